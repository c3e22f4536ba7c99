//! Warnings reach the person, under each engine.

use std::process::Command;

use gpushim_integration::containerd;
use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::enroot::Enroot;
use gpushim_integration::kubernetes::{self, Pod, container, kubectl};
use gpushim_integration::podman::{self, podman};
use gpushim_integration::slurm::{self, PYXIS_CONTAINER, srun};

use crate::support::*;

const VARIABLE: &str = "GPUSHIM_WARNINGS";
const NO_PLUGIN: &str = "the CNI plugin host-local, which leases addresses, is not in";

/// Makes RDMA the default, on a host whose RoCE interface cannot be attached.
fn break_the_default() -> Result<()> {
    configure("cni_dirs = ['/nonexistent']\n[defaults]\nrdma = 'auto'")
}

#[track_caller]
fn assert_one_warning(stderr: &str, text: &str) {
    assert_has(stderr, text);
    assert!(stderr.starts_with("gpushim: warning: ") && stderr.lines().count() == 1, "{stderr}");
}

/// `engine` runs Docker's or Podman's command line, and `run` is the start of its `run` command.
fn assert_engine_shows_warnings(engine: impl Fn(&str) -> Command, run: &str) -> Result<()> {
    let logs = |name: &str, options: &str| {
        engine(&format!("{run} --detach --name {name} {options} {IMAGE} probe")).succeed()?;
        engine(&format!("wait {name}")).succeed()?;
        report_and_stderr(&mut engine(&format!("logs {name}")))
    };
    let gpu = "--annotation gpushim/gpus=0";
    let (report, stderr) = logs("healthy", &format!("{gpu} --annotation gpushim/peers=nvlink"))?;
    assert_eq!((report.gpu_minors().len(), report.var(VARIABLE), &*stderr), (2, None, ""));

    break_the_default()?;
    let (report, stderr) = logs("warned", gpu)?;
    assert_one_warning(&stderr, NO_PLUGIN);
    assert_eq!((&report.cuda, report.var(VARIABLE)), (&uuids(Pairs4, &[0]), None));

    // With a terminal, the variable and `inspect` have the warning.
    engine(&format!("{run} --detach --tty --name terminal {gpu} {IMAGE} sleep 600")).succeed()?;
    let report: Report = engine("exec terminal probe").succeed()?.parse()?;
    assert_has(report.var(VARIABLE).unwrap_or_default(), NO_PLUGIN);
    let inspected = gpushim_integration::shell::run("gpushimctl inspect terminal")?;
    assert_has(
        inspected.lines().find(|row| row.contains("warning")).unwrap_or_default(),
        NO_PLUGIN,
    );

    // A key that the user set must give something.
    let asks = format!("{run} --rm {gpu} --annotation gpushim/rdma=auto");
    assert_has(&engine(&format!("{asks} --tty {IMAGE} probe")).fail()?, NO_PLUGIN);
    // Podman can show the line twice, if it attaches in time for the first.
    let (_, stderr) = report_and_stderr(&mut engine(&format!("{asks} {IMAGE} probe")))?;
    assert_one_warning(stderr.lines().next().unwrap_or_default(), NO_PLUGIN);
    Ok(())
}

#[test]
fn docker_logs_show_a_warning_and_a_terminal_gets_the_variable_or_an_error() {
    on_host(Pairs4, || {
        docker::start(&image::small()?)?;
        assert_engine_shows_warnings(docker, "run --pull never --runtime gpushim")
    });
}

#[test]
fn podman_logs_show_a_warning_and_a_terminal_gets_the_variable_or_an_error() {
    on_host(Pairs4, || {
        podman::install(&image::small()?, None)?;
        run("ip netns add wired")?;
        run("ip link add outer type veth peer name eth0 netns wired")?;
        run("ip -n wired address add 203.0.113.2/24 dev eth0")?;
        assert_engine_shows_warnings(
            |words| podman(None, words),
            "run --runtime /usr/local/bin/gpushim --network ns:/run/netns/wired --log-driver k8s-file",
        )
    });
}

#[test]
fn a_pods_log_shows_that_auto_lacks_a_grant() {
    on_host(Pairs4, || {
        containerd::configure()?;
        run("gpushimctl install containerd --default")?;
        configure("[[kubernetes.grant]]\nnamespaces = ['default']\nallow = ['rdma']")?;
        kubernetes::start(&image::small()?)?;
        kubernetes::start_plugin("")?;
        let pod = |name, tty: bool| {
            let mut main = container("main", 1);
            main["tty"] = tty.into();
            Pod::new(name, &[main]).with(|pod| pod["spec"]["runtimeClassName"] = Value::Null)
        };
        let healthy = pod("healthy", false).create()?;
        let warned = pod("warned", false).annotate("gpushim/rdma", "auto").create()?;
        let refused = pod("refused", true).annotate("gpushim/rdma", "auto").create()?;
        let log = |pod: &Pod| kubectl(&format!("logs {}", pod.name())).succeed();
        const CAUSE: &str = "has no grant for";

        assert_eq!(warned.report("main")?.rdma_nodes(), [""; 0]);
        assert_one_warning(log(&warned)?.lines().next().unwrap_or_default(), CAUSE);
        healthy.report("main")?;
        assert_eq!(log(&healthy)?.lines().count(), 1);
        refused.await_event(CAUSE)
    });
}

#[test]
fn enroot_prints_a_warning_once() {
    on_host(Pairs4, || {
        run("gpushimctl install enroot --config /etc/enroot")?;
        for enroot in Enroot::each(&image::small()?)? {
            let start = |variables: &str| {
                report_and_stderr(&mut enroot.start(None, &format!("env {variables}"), "probe")?)
            };
            assert_eq!(start("GPUSHIM_GPUS=0 GPUSHIM_PEERS=nvlink")?.1, "");
            let (report, stderr) = start("GPUSHIM_GPUS=0 NVIDIA_GDRCOPY=enabled")?;
            assert_one_warning(&stderr, "NVIDIA_GDRCOPY=enabled: this host has no such device");
            assert_eq!(report.var(VARIABLE), None);
        }
        Ok(())
    });
}

#[test]
fn the_enroot_hook_leaves_warnings_in_the_variable_under_pyxis() {
    on_host(Pairs4, || {
        run("gpushimctl install enroot --config /etc/enroot")?;
        let job =
            "env PYXIS_VERSION=0.24 SLURM_JOB_ID=1 SLURM_STEP_GPUS=0,1 CUDA_VISIBLE_DEVICES=0";
        for enroot in Enroot::each(&image::small()?)? {
            let start = |variables| enroot.start(None, &format!("{job} {variables}"), "probe");
            let report: Report =
                start("GPUSHIM_RDMA=nearest SLURM_RLIMIT_MEMLOCK=65536")?.succeed()?.parse()?;
            assert_has(report.var(VARIABLE).unwrap_or_default(), "memlock 64 KiB");
            assert_has(&start("GPUSHIM_GPUS=1")?.fail()?, "has no effect under Pyxis");
        }
        Ok(())
    });
}

#[test]
fn real_pyxis_refuses_peers_that_are_out_of_reach_and_reports_little_memlock() {
    on_host(Pairs4, || {
        let user = User::add()?;
        if !slurm::add_pyxis(&image::small()?, &user)? {
            println!("skipped: enroot with Pyxis is not on PATH");
            return Ok(());
        }
        run("gpushimctl install enroot --config /etc/enroot")?;
        slurm::start(&Pairs4.machine(), true)?;
        let step = |variables: &str, flags: &str| {
            let flags =
                format!("--export ALL{variables} {flags} --container-name {PYXIS_CONTAINER}");
            srun(&user, &format!("--quiet --gpus-per-task=1 --chdir / {flags} sh -c"))
        };
        let show = format!("echo \"[${VARIABLE}]\"");

        let stderr = step(",GPUSHIM_PEERS=all", "-n2").arg("true").fail()?;
        assert_has(&stderr, "--gres-flags=allow-task-sharing");
        let sharing = "-n2 --gres-flags=allow-task-sharing";
        assert_eq!(step(",GPUSHIM_PEERS=all", sharing).arg(&show).succeed()?, "[]\n[]\n");
        // A job with no second GPU loses nothing.
        assert_eq!(step(",GPUSHIM_PEERS=all", "-n1").arg(&show).succeed()?, "[]\n");

        use nix::sys::resource::{Resource, getrlimit, setrlimit};
        setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, getrlimit(Resource::RLIMIT_MEMLOCK)?.1)?;
        let mut waiting = step(",GPUSHIM_RDMA=nearest", "-n1");
        let (_, log) =
            background(waiting.arg(format!("{show}; ulimit -l; echo $$; exec sleep 50")))?;
        let lines = || {
            Vec::from_iter(fs::read_to_string(&log).unwrap_or_default().lines().map(String::from))
        };
        wait_until("the task runs", || lines().len() >= 3)?;
        let lines = lines();
        assert_has(&lines[0], "memlock 64 KiB");
        assert_eq!(lines[1], "64");
        assert_has(
            &run(&format!("gpushimctl inspect {}", lines[2]))?,
            "memlock 64 KiB: RDMA can pin",
        );
        Ok(())
    });
}

#[test]
fn a_warning_from_outside_the_planner_reaches_the_container_and_no_other_call() {
    on_host(Pairs4, || {
        write(host::CONFIG, "[defaults]\nrdam = 'auto'")?;
        let bundle = asking("")?;
        add_device(&bundle, "/dev/nvidia0", true)?;
        let log = scratch_dir("log")?.join("log");
        let shim = format!("gpushim --log {}", log.display());
        let (_, stderr) = report_and_stderr(&mut bundle.command(&format!("{shim} run")))?;
        assert_one_warning(&stderr, "no [defaults] were applied");
        assert_eq!(fs::read_to_string(&log)?.lines().count(), 1);

        // containerd parses both streams of the other calls together.
        assert_eq!(command(&format!("env GPUSHIM_LOG=loud {shim} list")).output()?.stderr, b"");

        edit_only(bundle.edit(|config| config["process"]["terminal"] = true.into())?)?;
        assert_has(
            &bundle.config()?["process"]["env"].to_string(),
            "GPUSHIM_WARNINGS=no [defaults]",
        );
        Ok(())
    });
}
