//! Jobs of PBS, LSF, Grid Engine and HTCondor.

use gpushim_integration::clusters;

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

#[test]
fn a_job_in_the_bundle_gives_gpus_only_below_its_own_schedulers_daemon() {
    on_host(Pairs4, || {
        for (index, (daemon, job)) in JOBS.into_iter().enumerate() {
            let bundle = asking("")?;
            for variable in job.split(' ').chain(["CUDA_VISIBLE_DEVICES=3,2"]) {
                bundle.env(variable)?;
            }
            act_as_daemon(JOBS[(index + 1) % JOBS.len()].0)?;
            assert_eq!(bundle.probe()?.open, [""; 0], "{job}");
            act_as_daemon(daemon)?;
            let report: Report = bundle.command("timeout 60 gpushim run").succeed()?.parse()?;
            assert_eq!(report.cuda, uuids(Pairs4, &[3, 2]), "{job}");
        }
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
        write_job(&user, &["JOB_ID=1", "SGE_CELL=default", "SGE_GPU=3"])?;
        clusters::start_grid_engine("1,3")?;
        user.command("timeout 120 qsub -sync y -cwd job gpu").succeed()?;
        assert_eq!(report(&user, "gpu-caller")?.cuda, uuids(Pairs4, &[1, 3]));
        assert_eq!(report(&user, "gpu-bundle")?.cuda, uuids(Pairs4, &[3]));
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
