//! Containers under a real Docker daemon.

use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::host::network::NEIGHBOUR_ADDRESS;

use crate::support::*;

fn docker_run(options: &str) -> std::process::Command {
    docker(&format!("run --pull never --runtime gpushim {options}"))
}

#[test]
fn one_docker_run_gets_its_gpu_a_peer_rdma_and_the_fast_interface() {
    on_host(Pairs4, || {
        docker::start(&image::small()?)?;
        let annotations = ["gpus=3", "peers=nvlink", "rdma=nearest", "net=nearest"]
            .map(|a| format!("--annotation gpushim/{a}"));
        docker_run(&format!("--detach --name job {} {IMAGE} sh -c", annotations.join(" ")))
            .arg(format!("{MKNOD_AND_PROBE}; exec sleep 600"))
            .succeed()?;
        let logs = || docker("logs job").succeed();
        wait_until("the container reports", || logs().is_ok_and(|logs| logs.ends_with("}\n")))?;

        let first: Report = logs()?.parse()?;
        let in_exec: Report = docker("exec job probe").succeed()?.parse()?;
        for report in [&first, &in_exec] {
            assert_eq!(report.gpu_minors(), [2, 3]);
            assert_eq!(report.denied, ["/dev/nvidia0", "/dev/nvidia1"]);
            assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), Some("1"));
            assert_eq!(report.cuda, uuids(Pairs4, &[3]));
            assert_eq!(report.rdma_nodes(), ["rdma_cm", "uverbs0"]);
            assert_eq!(report.interfaces.keys().collect::<Vec<_>>(), [FAST_INTERFACE, "eth0"]);
        }
        assert_has(&docker("exec job nvidia-smi").succeed()?, "GPU 1: NVIDIA A40");
        let ping =
            format!("exec job ping -c 1 -W 5 -s 8000 -I {FAST_INTERFACE} {NEIGHBOUR_ADDRESS}");
        assert_has(&docker(&ping).succeed()?, "1 packets received");

        docker("restart --time 0 job").succeed()?;
        let restarted: Report = docker("exec job probe").succeed()?.parse()?;
        assert_eq!(restarted.cuda, first.cuda);
        assert_eq!(leases().len(), 1);

        docker("rm --force job").succeed()?;
        assert_eq!((leases(), names("/run/gpushim/containers")), (vec![], vec![]));
        Ok(())
    });
}

#[test]
fn docker_shows_our_errors_and_runs_what_asks_for_nothing() {
    on_host(Pairs4, || {
        docker::start(&image::small()?)?;
        let run = |options: &str| docker_run(&format!("--rm {options} {IMAGE} probe"));
        let all: Report =
            run("--env NVIDIA_VISIBLE_DEVICES=all --user 1000 --read-only").succeed()?.parse()?;
        assert_eq!(all.cuda, uuids(Pairs4, &[0, 1, 2, 3]));
        let on_host: Report =
            run("--network host --annotation gpushim/rdma=nearest").succeed()?.parse()?;
        assert_eq!(on_host.interfaces[FAST_INTERFACE], "192.0.2.37/24");

        let stderr = run("--annotation gpushim/gpus=4").fail()?;
        assert_has(
            &stderr,
            "gpushim: gpushim/gpus=4: there is no GPU 4 to give: this caller can open 4 GPUs",
        );
        write("/etc/cdi/card.yaml", "cdiVersion: 9.9.9\nkind: example.com/card")?;
        assert_has(
            &run("--annotation cdi.k8s.io/a=example.com/card=0").fail()?,
            "/etc/cdi/card.yaml: cdiVersion",
        );
        configure("driver = 1")?;
        assert_has(
            &run("--annotation gpushim/gpus=0").fail()?,
            "/etc/gpushim/config.toml: line 1: unknown field `driver`",
        );

        let plain: Report = run("").succeed()?.parse()?;
        assert_eq!((plain.cuda, plain.open), (None, vec![]));
        Ok(())
    });
}
