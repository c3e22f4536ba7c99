//! What gpushim knows about each scheduler. A new scheduler is one more row of `SCHEDULERS`.

use super::slurm_conf::{self, GpuSettings};

#[derive(Debug)]
pub struct Scheduler {
    pub name: &'static str,
    /// Variables that are set in every job. The first holds the job's ID, where there is one.
    pub job_variables: &'static [&'static str],
    /// The start of another variable's name, where other programs set a job variable too.
    pub required_prefix: Option<&'static str>,
    /// The programs from which a job's processes descend.
    pub daemons: &'static [&'static str],
    pub cgroups: &'static [JobCgroup],
    /// The text before the job's number in the command line of the job's daemon.
    pub before_id_in_title: Option<&'static str>,
    /// Variables in which the scheduler lists the job's GPUs, the most specific first. Their indices
    /// count the host's GPUs, and not only those that the job can open.
    pub assignment_variables: &'static [&'static str],
    /// The start of the variables that list a job's share of each resource that a site has named.
    pub resource_prefix: Option<&'static str>,
    /// The scheduler sets a visibility variable for each task, and an assignment covers all the tasks
    /// on the host, so it cannot take that variable's place.
    pub assigns_to_tasks: bool,
    /// A variable that is set in a step of a job.
    pub step_variable: Option<&'static str>,
    /// A variable that holds the number of GPUs that the job, or its step, has on this host.
    pub gpu_count_variable: Option<&'static str>,
    /// A variable that shows that the cluster schedules GPUs, so that a job which lists none has none.
    pub schedules_gpus_variable: Option<&'static str>,
    /// A variable that is set where all the tasks of a step share one enroot container.
    pub shared_container_variable: Option<&'static str>,
    /// A variable that is set where the scheduler has added all of the job's variables to the image's.
    pub own_bundle_variable: Option<&'static str>,
    /// Set for a scheduler that gives a job without GPUs no visibility variable. Only its
    /// configuration then tells such a job from one on a cluster that does not schedule GPUs.
    pub config: Option<ConfigFile>,
    /// How a user lets a task open the GPUs of the job's other tasks.
    pub task_sharing_advice: &'static str,
}

/// The path of a job's cgroup.
#[derive(Debug)]
pub struct JobCgroup {
    /// Text that the path contains.
    pub base: &'static str,
    /// The text that follows `base`, and precedes the job's number. `None` if the path has no number.
    pub before_id: Option<&'static str>,
}

/// Where a scheduler's configuration is, and how to read it.
#[derive(Debug)]
pub struct ConfigFile {
    /// An environment variable that names the file. It is tried before `paths`.
    pub variable: &'static str,
    pub paths: &'static [&'static str],
    pub parse: fn(&str) -> GpuSettings,
}

const fn numbered(base: &'static str, before_id: &'static str) -> JobCgroup {
    JobCgroup { base, before_id: Some(before_id) }
}

const fn below(base: &'static str) -> JobCgroup {
    JobCgroup { base, before_id: None }
}

const SLURM_TASK_SHARING: &str =
    "under Slurm add --gres-flags=allow-task-sharing, or use --gpus-per-node";

const BLANK: Scheduler = Scheduler {
    name: "",
    job_variables: &[],
    required_prefix: None,
    daemons: &[],
    cgroups: &[],
    before_id_in_title: None,
    assignment_variables: &[],
    resource_prefix: None,
    assigns_to_tasks: false,
    step_variable: None,
    gpu_count_variable: None,
    schedules_gpus_variable: None,
    shared_container_variable: None,
    own_bundle_variable: None,
    config: None,
    task_sharing_advice: "ask the scheduler for all the GPUs in one job",
};

/// Where jobs are nested and several rows match, the first one counts.
pub const SCHEDULERS: &[Scheduler] = &[
    Scheduler {
        name: "Slurm",
        job_variables: &["SLURM_JOB_ID"],
        daemons: &["slurmstepd"],
        // Newer releases name a job's cgroup by an ID that starts with "s", and not by its number.
        cgroups: &[numbered("slurm", "/job_"), below("slurmstepd.scope/s")],
        before_id_in_title: Some("slurmstepd: ["),
        assignment_variables: &["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"],
        assigns_to_tasks: true,
        step_variable: Some("SLURM_STEP_ID"),
        gpu_count_variable: Some("SLURM_GPUS_ON_NODE"),
        shared_container_variable: Some("PYXIS_VERSION"),
        own_bundle_variable: Some("SLURM_CONTAINER"),
        config: Some(ConfigFile {
            variable: "SLURM_CONF",
            // In configless mode, slurmd keeps the file that it fetches at the second path.
            paths: &["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"],
            parse: slurm_conf::parse,
        }),
        task_sharing_advice: SLURM_TASK_SHARING,
        ..BLANK
    },
    Scheduler {
        name: "Flux",
        job_variables: &["FLUX_JOB_ID"],
        daemons: &["flux-shell"],
        // Flux sets no device cgroup, so a confined Flux task is one that runs inside a Slurm job.
        task_sharing_advice: SLURM_TASK_SHARING,
        ..BLANK
    },
    Scheduler {
        name: "PBS",
        job_variables: &["PBS_JOBID"],
        daemons: &["pbs_mom"],
        cgroups: &[
            numbered("/pbs", ".service/jobid/"),
            numbered("/pbs", ".service/jobs/"),
            numbered("/torque", "/"),
        ],
        // Torque sets this. OpenPBS gives a job without GPUs an empty visibility variable.
        schedules_gpus_variable: Some("PBS_GPUFILE"),
        ..BLANK
    },
    Scheduler {
        name: "LSF",
        job_variables: &["LSB_JOBID"],
        daemons: &["res", "sbatchd"],
        cgroups: &[numbered("/lsf/", "/job.")],
        // These are for a job under MPS, and for one with AMD's GPUs.
        assignment_variables: &["CUDA_VISIBLE_DEVICES_ORIG", "GPU_DEVICE_ORDINAL"],
        // LSF always schedules GPUs, and sets no device cgroup for a job that has none.
        schedules_gpus_variable: Some("LSB_JOBID"),
        ..BLANK
    },
    Scheduler {
        name: "Grid Engine",
        job_variables: &["JOB_ID", "SGE_JOB_SPOOL_DIR"],
        required_prefix: Some("SGE_"),
        daemons: &["sge_shepherd"],
        cgroups: &[numbered("/UGE", "/"), numbered("/sge", "/")],
        // Each site names its resource map, and these are the usual names.
        assignment_variables: &[
            "SGE_HGR_gpu",
            "SGE_HGR_GPU",
            "SGE_HGR_gpus",
            "SGE_HGR_gpu_card",
            "SGE_HGR_cuda",
            "SGE_GPU",
        ],
        resource_prefix: Some("SGE_HGR_"),
        ..BLANK
    },
    Scheduler {
        name: "HTCondor",
        job_variables: &["_CONDOR_JOB_AD", "_CONDOR_SLOT", "_CONDOR_SCRATCH_DIR"],
        daemons: &["condor_starter"],
        cgroups: &[below("/htcondor/")],
        assignment_variables: &["_CONDOR_AssignedGPUs"],
        ..BLANK
    },
];
