//! Jobs of PBS, LSF, Grid Engine and HTCondor.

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
