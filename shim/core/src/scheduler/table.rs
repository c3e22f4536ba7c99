//! What gpushim knows about each scheduler. A new scheduler is one more row of `SCHEDULERS`.

use super::slurm_conf::{self, GpuSettings};

#[derive(Debug)]
pub struct Scheduler {
    /// The variable that is set in every job, and nowhere else.
    pub job_id_variable: &'static str,
    /// Variables that list the GPUs of the job, or of its step, on this host.
    pub gpu_list_variables: &'static [&'static str],
    /// A variable that holds the number of those GPUs.
    pub gpu_count_variable: Option<&'static str>,
    /// A variable that is set where all the tasks of a step share one enroot container.
    pub shared_container_variable: Option<&'static str>,
    /// Set for a scheduler that gives a job without GPUs no visibility variable. Only its
    /// configuration then tells such a job from one on a cluster that does not schedule GPUs.
    pub config: Option<ConfigFile>,
    /// How a user lets a task open the GPUs of the job's other tasks.
    pub task_sharing_advice: &'static str,
}

/// Where a scheduler's configuration is, and how to read it.
#[derive(Debug)]
pub struct ConfigFile {
    /// An environment variable that names the file. It is tried before `paths`.
    pub variable: &'static str,
    pub paths: &'static [&'static str],
    pub parse: fn(&str) -> GpuSettings,
}

const SLURM_TASK_SHARING: &str =
    "under Slurm add --gres-flags=allow-task-sharing, or use --gpus-per-node";

/// Where jobs are nested and several rows match, the first one counts.
pub const SCHEDULERS: &[Scheduler] = &[
    Scheduler {
        job_id_variable: "SLURM_JOB_ID",
        gpu_list_variables: &["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"],
        gpu_count_variable: Some("SLURM_GPUS_ON_NODE"),
        shared_container_variable: Some("PYXIS_VERSION"),
        config: Some(ConfigFile {
            variable: "SLURM_CONF",
            // In configless mode, slurmd keeps the file that it fetches at the second path.
            paths: &["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"],
            parse: slurm_conf::parse,
        }),
        task_sharing_advice: SLURM_TASK_SHARING,
    },
    Scheduler {
        job_id_variable: "FLUX_JOB_ID",
        gpu_list_variables: &[],
        gpu_count_variable: None,
        shared_container_variable: None,
        config: None,
        // Flux sets no device cgroup, so a confined Flux task is one that runs inside a Slurm job.
        task_sharing_advice: SLURM_TASK_SHARING,
    },
];
