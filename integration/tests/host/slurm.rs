//! Slurm's own containers and rootless Podman, under real slurmctld and slurmd.

use gpushim_integration::docker::{self, IMAGE};
use gpushim_integration::podman;
use gpushim_integration::slurm::{self, srun};

use crate::support::*;

/// Runs `probe` in each task's container. Each writes to a file, because srun mixes long lines.
fn reports(user: &User, words: &str, bundle: &str) -> Result<Vec<Report>> {
    srun(
        user,
        &format!(
            "{words} --output {bundle}/task-%t --error none --container {bundle} /usr/bin/probe"
        ),
    )
    .succeed()?;
    let files = names(bundle).into_iter().filter(|name| name.starts_with("task-"));
    files.map(|name| fs::read_to_string(Path::new(bundle).join(name))?.parse()).collect()
}

/// Starts Slurm and a job that is allocated one GPU. Returns that GPU's UUID.
fn start_with_a_neighbour(user: &User, constrain: bool) -> Result<Vec<String>> {
    run("gpushimctl install slurm")?;
    // Podman is installed first, because Slurm's packages bring a newer C library.
    podman::install(&image::small()?, Some(user))?;
    slurm::start(&Pairs4.machine(), constrain)?;
    let mut other_job = srun(user, "--gpus=1 sh -c");
    let script = format!(
        "LD_LIBRARY_PATH={} {}; sleep 60",
        driver::library_dir(Path::new("/")).display(),
        "/usr/bin/probe"
    );
    copy_program(built("probe")?, "/usr/bin/probe")?;
    let (_, log) = background(other_job.arg(script))?;
    let report = || fs::read_to_string(&log)?.parse::<Report>();
    let _ = wait_until("the other job runs", || report().is_ok());
    report()?.cuda.context("no CUDA")
}

fn assert_each_task_has_its_own(user: &User, taken: &[String]) -> Result<()> {
    let bundle = users_bundle(user, json!({}))?;
    let tasks = reports(user, "-n2 --gpus-per-task=1", &bundle)?;
    let mut gpus: Vec<_> =
        tasks.iter().flat_map(|task| task.cuda.clone()).flatten().chain(taken.to_vec()).collect();
    assert!(
        tasks.iter().all(|task| task.gpu_minors().len() == 1 && task.denied.is_empty()),
        "{tasks:?}"
    );
    gpus.sort();
    gpus.dedup();
    assert_eq!(gpus.len(), 3, "{tasks:?}");

    assert_eq!(reports(user, "-n1", &bundle)?[0].open, [""; 0]);
    Ok(())
}

#[test]
fn each_task_gets_its_own_gpu_with_no_device_cgroup() {
    on_host(Pairs4, || {
        let user = User::add()?;
        let taken = start_with_a_neighbour(&user, false)?;
        assert_each_task_has_its_own(&user, &taken)?;
        let listed = srun(&user, "--gpus=2 gpushimctl list").succeed()?;
        assert_eq!(
            [listed.matches("allocated, as").count(), listed.matches("in reach").count()],
            [2, 2],
            "{listed}"
        );

        let words = format!(
            "--gpus=1 podman --runtime /usr/local/bin/gpushim run --rm --env SLURM_JOB_ID --env CUDA_VISIBLE_DEVICES {IMAGE} probe"
        );
        let report: Report = srun(&user, &words).succeed()?.parse()?;
        assert!(
            report.gpu_minors().len() == 1
                && report.cuda.is_some_and(|gpus| gpus.len() == 1 && gpus != taken)
        );

        let podman = |options: &str| {
            let run = "podman --runtime /usr/local/bin/gpushim run --rm";
            srun(&user, &format!("--gpus=1 {run} {options} {IMAGE} probe"))
        };
        let from_another_job = "--env SLURM_JOB_ID=999 --env CUDA_VISIBLE_DEVICES=0";
        assert_eq!(podman(from_another_job).succeed()?.parse::<Report>()?.open, [""; 0]);
        for options in ["--env NVIDIA_VISIBLE_DEVICES=all", "--annotation gpushim/gpus=0"] {
            let report: Report = podman(options).succeed()?.parse()?;
            assert!(report.cuda.is_some_and(|gpus| gpus.len() == 1 && gpus != taken), "{options}");
        }

        let bundle = users_bundle(&user, json!({ "gpushim/gpus": "0" }))?;
        let cleared = format!("env -i PATH={} XDG_RUNTIME_DIR=/run/user/{}", host::PATH, User::ID);
        let step = format!("--gpus=1 {cleared} gpushim run --bundle {bundle} cleared");
        assert_has(&srun(&user, &step).fail()?, "whose variables gpushim cannot find");
        Ok(())
    });
}

#[test]
fn each_task_gets_its_own_gpu_and_with_task_sharing_its_peers() {
    on_host(Pairs4, || {
        let user = User::add()?;
        let taken = start_with_a_neighbour(&user, true)?;
        assert_each_task_has_its_own(&user, &taken)?;

        let bundle = users_bundle(&user, json!({ "gpushim/peers": "all" }))?;
        let tasks =
            reports(&user, "-n2 --gpus-per-task=1 --gres-flags=allow-task-sharing", &bundle)?;
        assert_eq!(
            (tasks[0].gpu_minors().len(), tasks[0].gpu_minors()),
            (2, tasks[1].gpu_minors())
        );
        assert!(tasks[0].cuda != tasks[1].cuda, "{tasks:?}");
        assert!(
            tasks.iter().all(|task| task
                .cuda
                .as_ref()
                .is_some_and(|gpus| gpus.len() == 1 && *gpus != taken))
        );

        let explained =
            srun(&user, "-n2 --gpus-per-task=1 gpushimctl explain --peers all").succeed()?;
        assert_has(&explained, "--gres-flags=allow-task-sharing");
        assert!(!Path::new("/run/gpushim/inventory.json").exists());
        let words = format!(
            "--gpus=2 podman --runtime /usr/local/bin/gpushim run --rm --annotation gpushim/gpus=all {IMAGE} probe"
        );
        assert_eq!(srun(&user, &words).succeed()?.parse::<Report>()?.gpu_minors().len(), 2);
        Ok(())
    });
}

#[test]
fn the_recipe_for_docker_gives_a_confined_job_its_own_gpu() {
    on_host(Pairs4, || {
        let user = User::add()?;
        docker::start(&image::small()?)?;
        let taken = start_with_a_neighbour(&user, true)?;
        let start = |flags: &str| {
            let explain = format!("{flags} gpushimctl explain --gpus all --json");
            let plan: Value = serde_json::from_str(&srun(&user, &explain).succeed()?)?;
            let gpus = serde_json::from_value::<Vec<String>>(plan["gpus"].clone())?.join(",");
            let gpus = if gpus.is_empty() { "none" } else { &gpus };
            let options =
                format!("--annotation gpushim/gpus={gpus} --env NVIDIA_VISIBLE_DEVICES=all");
            let run = format!("run --rm --runtime gpushim {options} {IMAGE} probe");
            docker::docker(&run).succeed()?.parse::<Report>()
        };
        assert!(start("--gpus=1")?.cuda.is_some_and(|gpus| gpus.len() == 1 && gpus != taken));
        assert_eq!(start("-n1")?.open, [""; 0]);
        Ok(())
    });
}

#[test]
fn a_job_without_gpus_gets_none_where_an_included_file_schedules_them() {
    on_host(Pairs4, || {
        act_as_daemon("slurmstepd")?;
        let job = || asking("gpus=all")?.env("SLURM_JOB_ID=1")?.probe();
        write("/etc/slurm/slurm.conf", "ClusterName=a\ninclude\tparts/gres # why\n")?;
        write("/etc/slurm/parts/gres", "# GresTypes=gpu\nInclude /etc/slurm/slurm.conf\n")?;
        assert_eq!(job()?.gpu_minors().len(), 4);
        write("/etc/slurm/parts/gres", "GresTypes\t=\tmps,GPU\r\n")?;
        assert_eq!(job()?.open, [""; 0]);
        for (include, count) in
            [("parts/g*s", 0), ("parts/%c", 0), ("parts/*.conf", 4), ("gone", 0)]
        {
            write("/etc/slurm/slurm.conf", format!("Include {include}"))?;
            assert_eq!(job()?.gpu_minors().len(), count, "{include}");
        }
        Ok(())
    });
}
