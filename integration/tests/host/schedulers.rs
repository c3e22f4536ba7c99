//! Jobs of PBS, LSF, Grid Engine and HTCondor.

use gpushim_integration::clusters;
use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::podman;

use crate::support::*;

/// Each scheduler's daemon, and the variables that mark its job.
const JOBS: [(&str, &str); 6] = [
    ("slurmstepd", "SLURM_JOB_ID=7"),
    ("flux-shell", "FLUX_JOB_ID=f7"),
    ("pbs_mom", "PBS_JOBID=7.server"),
    ("res", "LSB_JOBID=7"),
    ("sge_shepherd", "JOB_ID=7 SGE_ROOT=/sge"),
    ("condor_starter", "_CONDOR_SLOT=slot1_1"),
];

fn cuda_image() -> Result<Bundle> {
    let bundle = asking("")?;
    bundle.env("NVIDIA_VISIBLE_DEVICES=all")?;
    Ok(bundle)
}

#[test]
fn a_cuda_image_gets_only_its_jobs_gpus() {
    on_host(Nvswitch8, || {
        let bundle = cuda_image()?;
        for (_, job) in JOBS {
            let mut run =
                bundle.command(&format!("env {job} CUDA_VISIBLE_DEVICES=2,3 gpushim run"));
            let report: Report = run.succeed()?.parse()?;
            assert_eq!((report.gpu_minors().len(), report.cuda), (2, uuids(Nvswitch8, &[2, 3])));
        }
        let gpus = Nvswitch8.machine().gpus;
        let short_uuids = format!("{}, {}", &gpus[1].uuid[..12], &gpus[6].uuid[..12]);
        for (job, variable, value) in
            [(JOBS[4].1, "SGE_HGR_gpu", "1 6"), (JOBS[5].1, "_CONDOR_AssignedGPUs", &short_uuids)]
        {
            let mut run = bundle.command(&format!("env {job} gpushim run"));
            let report: Report = run.env(variable, value).succeed()?.parse()?;
            assert_eq!(report.cuda, uuids(Nvswitch8, &[1, 6]), "{variable}");
        }
        Ok(())
    });
}

/// Runs `bundle` with an empty environment, as a child of `shell`, which is in `job`.
fn run_cleared(job: &str, shell: &str, bundle: &Bundle) -> Result<Report> {
    let run = bundle.command(&format!("env -i PATH={} gpushim run", host::PATH));
    let mut shell = command(&format!("env {job} {shell} -c"));
    shell.args(["\"$@\"; exit", "sh"]).arg(run.get_program()).args(run.get_args());
    shell.succeed()?.parse()
}

#[test]
fn a_job_still_counts_where_the_environment_is_cleared() {
    on_host(Pairs4, || {
        for (daemon, job) in JOBS {
            act_as_daemon(daemon)?;
            let variables = format!("{job} CUDA_VISIBLE_DEVICES=3,2");
            let start = |bundle: &Bundle| run_cleared(&variables, "sh", bundle);
            assert_eq!(start(&cuda_image()?)?.cuda, uuids(Pairs4, &[2, 3]), "{job}");
            let bundle = asking("")?;
            assert_eq!(start(&bundle)?.open, [""; 0], "{job}");
            for variable in job.split(' ').chain(["CUDA_VISIBLE_DEVICES=3,2"]) {
                bundle.env(variable)?;
            }
            assert_eq!(start(&bundle)?.cuda, uuids(Pairs4, &[3, 2]), "{job}");
            assert_refused(&cuda_image()?, "whose variables gpushim cannot find")?;
        }
        Ok(())
    });
}

#[test]
fn sudo_keeps_a_job_that_has_neither_a_cgroup_nor_a_daemon_above_it() {
    on_host(Pairs4, || {
        copy_program("/bin/sh", "/usr/local/bin/sudo")?;
        let job = "PBS_JOBID=1 CUDA_VISIBLE_DEVICES=2";
        assert_eq!(run_cleared(job, "sudo", &cuda_image()?)?.cuda, uuids(Pairs4, &[2]));
        Ok(())
    });
}

#[test]
fn a_daemon_that_was_started_in_a_job_gives_its_gpus_only_on_request() {
    on_host(Pairs4, || {
        let script = "#!/bin/sh\nPBS_JOBID=1 CUDA_VISIBLE_DEVICES=2 exec $(which -a dockerd | grep -vm1 /usr/local/sbin)\n";
        write_program("/usr/local/sbin/dockerd", script)?;
        docker::start(&image::small()?)?;
        let start = |options: &str| {
            let run = format!("run --rm --runtime gpushim {options} {IMAGE} probe");
            docker(&run).succeed()?.parse::<Report>()
        };
        assert_eq!(start("")?.open, [""; 0]);
        assert_eq!(start("--gpus all")?.cuda, uuids(Pairs4, &[2]));
        assert_eq!(start("--env PBS_JOBID=1")?.cuda, uuids(Pairs4, &[2]));
        Ok(())
    });
}

#[test]
fn podman_is_limited_to_a_job_that_has_no_cgroup() {
    on_host(Pairs4, || {
        let user = User::add()?;
        podman::install(&image::small()?, Some(&user))?;
        let start = |options: &str| {
            let job = "SLURM_JOB_ID=8 CUDA_VISIBLE_DEVICES=2";
            let run = "podman --runtime /usr/local/bin/gpushim run --rm";
            user.command(&format!("env {job} {run} {options} {IMAGE} probe"))
        };
        for options in [
            "--env SLURM_JOB_ID --env CUDA_VISIBLE_DEVICES",
            "--env NVIDIA_VISIBLE_DEVICES=all",
            "--annotation gpushim/gpus=0",
        ] {
            let report: Report = start(options).succeed()?.parse()?;
            assert_eq!((report.gpu_minors().len(), report.cuda), (1, uuids(Pairs4, &[2])));
        }
        assert_has(&start("--env NVIDIA_VISIBLE_DEVICES=0,1,2,3").fail()?, "this job holds 1 GPU");

        let of_another_job = "--env SLURM_JOB_ID=x --env CUDA_VISIBLE_DEVICES=0,1";
        let (report, stderr) = report_and_stderr(&mut start(of_another_job))?;
        assert_eq!(report.open, [""; 0]);
        assert_has(&stderr, "no GPU: SLURM_JOB_ID=x");
        let report: Report = start(&format!("--tty {of_another_job}")).succeed()?.parse()?;
        assert_has(report.var("GPUSHIM_WARNINGS").unwrap_or_default(), "no GPU: SLURM_JOB_ID=x");
        Ok(())
    });
}

#[test]
fn a_container_that_asks_for_nothing_starts_in_a_job_whose_gpus_are_unknown() {
    on_host(Pairs4, || {
        let job = "env JOB_ID=4 SGE_HGR_gpu=gpu1 gpushim run";
        let (report, stderr) = report_and_stderr(&mut asking("")?.command(job))?;
        assert_eq!(report.open, [""; 0]);
        assert_has(&stderr, "warning: no GPU: the job's SGE_HGR_gpu=gpu1");
        assert_has(&cuda_image()?.command(job).fail()?, "neither an index nor a UUID");
        Ok(())
    });
}

/// Writes a job that runs a CUDA image twice: with the job's environment, and with the job only in
/// the bundle, as `variables`. Each run writes its report to a file whose name starts with the job's
/// argument.
fn write_job(user: &User, variables: &[&str]) -> Result<()> {
    let (plain, described) = (users_bundle(user, json!({}))?, users_bundle(user, json!({}))?);
    for (bundle, variables) in
        [(&plain, &["NVIDIA_VISIBLE_DEVICES=all"][..]), (&described, variables)]
    {
        let path = format!("{bundle}/config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
        config["process"]["env"] = json!(variables);
        config["process"]["args"] = json!(["/usr/bin/probe"]);
        config["process"]["terminal"] = false.into();
        fs::write(path, config.to_string())?;
    }
    let (home, path, id) = (user.home.display(), host::PATH, User::ID);
    let run = format!("PATH={path} XDG_RUNTIME_DIR=/run/user/{id} gpushim run --bundle");
    let script = format!(
        "#!/bin/sh\nenv {run} {plain} a$1 >{home}/$1-caller 2>&1\n\
         env -i {run} {described} b$1 >{home}/$1-bundle 2>&1\n"
    );
    write_program(user.home.join("job"), script)
}

fn report(user: &User, name: &str) -> Result<Report> {
    fs::read_to_string(user.home.join(name))?.parse()
}

#[test]
fn real_grid_engine_bounds_its_jobs() {
    on_host(Pairs4, || {
        let user = User::add()?;
        write_job(&user, &["JOB_ID=1", "SGE_CELL=default", "SGE_GPU=2"])?;
        clusters::start_grid_engine("1,3")?;
        user.command("timeout 120 qsub -sync y -cwd job gpu").succeed()?;
        assert_eq!(report(&user, "gpu-caller")?.cuda, uuids(Pairs4, &[1, 3]));
        assert_eq!(report(&user, "gpu-bundle")?.cuda, uuids(Pairs4, &[1, 3]));
        Ok(())
    });
}

#[test]
fn real_htcondor_bounds_its_jobs() {
    on_host(Pairs4, || {
        let (user, gpus) = (User::add()?, Pairs4.machine().gpus);
        let short_uuid = &gpus[2].uuid[..12];
        write_job(&user, &["_CONDOR_SLOT=slot1_1", &format!("CUDA_VISIBLE_DEVICES={short_uuid}")])?;
        clusters::start_htcondor(short_uuid)?;
        let jobs = "executable = job\nlog = log\nshould_transfer_files = no\n\
                    arguments = gpu\nrequest_gpus = 1\nqueue\n\
                    arguments = cpu\nrequest_gpus = 0\nqueue\n";
        write(user.home.join("jobs"), jobs)?;
        user.command("condor_submit jobs").succeed()?;
        user.command("condor_wait -wait 120 log").succeed()?;
        for name in ["gpu-caller", "gpu-bundle"] {
            assert_eq!(report(&user, name)?.cuda, uuids(Pairs4, &[2]), "{name}");
        }
        assert_eq!(report(&user, "cpu-caller")?.open, [""; 0]);
        Ok(())
    });
}
