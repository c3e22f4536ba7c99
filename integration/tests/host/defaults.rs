//! `auto` and `[defaults]`.

use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::enroot::Enroot;
use gpushim_integration::podman::{self, podman};

use crate::support::*;

/// Starts a container, and returns its report and its warnings. Those about the memlock limit are left
/// out, because they depend on the real machine.
fn start(bundle: &Bundle) -> Result<(Report, String)> {
    let (report, stderr) = report_and_stderr(&mut bundle.command("gpushim run"))?;
    let lines = stderr.lines().filter(|line| !line.contains("warning: memlock"));
    Ok((report, lines.collect::<Vec<_>>().join("\n")))
}

/// Whether the container has an RDMA device, and whether it has the fast interface.
fn fabric(report: &Report) -> (bool, bool) {
    (!report.rdma_nodes().is_empty(), report.interfaces.contains_key(FAST_INTERFACE))
}

#[track_caller]
fn assert_starts_without_rdma(cause: &str) -> Result<()> {
    for requests in ["gpus=0", "gpus=0 rdma=auto"] {
        let (report, warnings) = start(&asking(requests)?)?;
        assert_eq!((report.gpu_minors().len(), fabric(&report)), (1, (false, false)));
        assert_has(&warnings, cause);
        assert!(warnings.lines().count() == 1 && warnings.len() < 400, "{warnings}");
    }
    Ok(())
}

#[test]
fn auto_is_quiet_only_on_a_host_with_no_rdma_hardware() {
    on_host(Plain, || {
        let mut machine = Pairs4.machine();
        machine.nics.clear();
        host::add_hardware(&machine)?;
        configure("[defaults]\nrdma = 'auto'\nnet = 'nearest'\n[rdma]\ntopology = '/gone.xml'")?;
        for requests in ["gpus=0", "gpus=0 rdma=auto net=nearest"] {
            let (report, warnings) = start(&asking(requests)?)?;
            assert_eq!((report.gpu_minors().len(), &*warnings), (1, ""));
        }
        link("..", "/sys/bus/pci/drivers/mlx5_core/0000:5e:00.0")?;
        assert_starts_without_rdma("modprobe mlx5_ib")
    });
}

#[test]
fn auto_warns_of_each_kind_of_broken_setup() {
    on_host(Pairs4, || {
        const AUTO: &str = "[defaults]\nrdma = 'auto'";
        configure(AUTO)?;
        let (report, warnings) = start(&asking("gpus=0")?)?;
        assert_eq!((fabric(&report), &*warnings), ((true, true), ""));

        write("/etc/cni-not-executable/host-local", "")?;
        for (settings, cause) in [
            (format!("cni_dirs = ['/nonexistent']\n{AUTO}"), "the CNI plugin host-local"),
            (
                format!("cni_dirs = ['/etc/cni-not-executable']\n{AUTO}"),
                "the CNI plugin host-local",
            ),
            (format!("{AUTO}\n[rdma]\ndevices = ['mxl*']"), "is not allowed by [rdma] devices"),
            (format!("{AUTO}\n[rdma]\ntopology = '/gone.xml'"), "/gone.xml"),
        ] {
            configure(&settings)?;
            assert_starts_without_rdma(cause)?;
        }
        write(host::CONFIG, AUTO)?;
        assert_starts_without_rdma("is not listed")?;
        configure(AUTO)?;
        run(&format!("ip link set {FAST_INTERFACE} down"))?;
        assert_starts_without_rdma("is down")?;
        write("/sys/module/ib_core/parameters/netns_mode", "N\n")?;
        assert_starts_without_rdma("rdma system set netns shared")?;
        write("/sys/module/ib_core/parameters/netns_mode", "Y\n")?;
        fs::remove_file("/dev/infiniband/uverbs0")?;
        assert_starts_without_rdma("is ib_uverbs loaded?")?;
        write("/sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n")?;
        assert_starts_without_rdma("has no active port")
    });
}

#[test]
fn a_missing_topology_file_stops_only_a_request_for_rdma() {
    on_host(Nvswitch8, || {
        configure("[rdma]\ntopology = '/gone.xml'")?;
        let (report, warnings) = start(&asking("gpus=0")?)?;
        assert_eq!((report.gpu_minors().len(), &*warnings), (1, ""));
        assert_refused(&asking("gpus=0 rdma=nearest")?, "cannot read the topology file /gone.xml")?;
        assert_has(&run("gpushimctl labels")?, "gpushim/gpu.count=8");
        Ok(())
    });
}

#[test]
fn default_peers_and_interfaces_go_to_containers_with_a_gpu() {
    on_host(Pairs4, || {
        configure(&format!("[defaults]\npeers = 'NVLink'\nnet = ' {FAST_INTERFACE} '"))?;
        let by_engine = asking("")?;
        add_device(&by_engine, "/dev/nvidia1", true)?;
        for bundle in [asking("gpus=0")?, by_engine] {
            let (report, warnings) = start(&bundle)?;
            assert_eq!((report.gpu_minors(), &report.cuda), (vec![0, 1], &uuids(Pairs4, &[0])));
            assert_eq!((fabric(&report), &*warnings), ((false, true), ""));
            assert_eq!(report.var("NCCL_SOCKET_IFNAME"), Some(&*format!("={FAST_INTERFACE}")));
        }
        let report = asking("gpus=0 peers=none net=none")?.probe()?;
        assert_eq!((report.gpu_minors(), fabric(&report)), (vec![1], (false, false)));
        for bundle in [&asking("")?, asking("")?.env("NVIDIA_VISIBLE_DEVICES=none")?] {
            let report = bundle.probe()?;
            assert_eq!((report.gpu_minors(), fabric(&report)), (vec![], (false, false)));
        }

        let before = host_network()?;
        let bundle = asking("gpus=0")?;
        bundle.edit(|config| config["linux"]["sysctl"] = json!({}))?;
        let on_host = bundle.share_namespace("network", None)?.probe()?;
        assert_eq!(on_host.interfaces[FAST_INTERFACE], "192.0.2.37/24");
        assert_eq!((host_network()?, leases()), (before, vec![]));
        Ok(())
    });
}

#[test]
fn defaults_give_no_network_to_a_docker_container_that_was_denied_one() {
    on_host(Pairs4, || {
        configure(&format!("[defaults]\nrdma = 'auto'\nnet = '{FAST_INTERFACE}'"))?;
        docker::start(&image::small()?)?;
        let gpu = "--pull never --runtime gpushim --annotation gpushim/gpus=0";
        let probe = |options: &str| {
            let words = format!("run --rm {gpu} {options} {IMAGE} probe");
            report_and_stderr(&mut docker(&words)).map(|(report, stderr)| (fabric(&report), stderr))
        };
        assert_eq!(probe("")?.0, (true, true));
        assert_eq!(probe("--network none")?, ((false, false), String::new()));
        assert_eq!(probe("--network none --annotation gpushim/net=nearest")?.0, (true, true));

        docker(&format!("create --name cut {gpu} {IMAGE} probe")).succeed()?;
        docker("network disconnect bridge cut").succeed()?;
        assert_eq!(fabric(&docker("start --attach cut").succeed()?.parse()?), (false, false));

        let volumes =
            ["hostname", "hosts", "resolv.conf"].map(|n| format!("-v /dev/null:/etc/{n}"));
        let (got, stderr) = probe(&format!("--network none {}", volumes.join(" ")))?;
        assert_eq!(got, (false, false));
        assert_has(&stderr, "cannot tell whether Docker gave the container a network");

        // Another container's namespace gets no link, and one that has the link already shares it.
        for (name, options) in [("closed", "--network none"), ("plain", ""), ("linked", gpu)] {
            docker(&format!("run --detach --name {name} {options} {IMAGE} sleep 600")).succeed()?;
        }
        assert_eq!(probe("--network container:closed")?, ((false, false), String::new()));
        let (got, stderr) = probe("--network container:plain")?;
        assert_eq!(got, (false, false));
        assert_has(&stderr, "another container's network namespace");
        assert_eq!((probe("--network container:linked")?.0, leases().len()), ((true, true), 1));
        Ok(())
    });
}

#[test]
fn defaults_give_no_infiniband_to_a_podman_container_that_was_denied_a_network() {
    on_host(Nvswitch8, || {
        configure("[defaults]\nrdma = 'auto'")?;
        let (image, user) = (image::small()?, User::add()?);
        host::char_device("/dev/net/tun", 10, 200)?;
        podman::install(&image, None)?;
        podman(Some(&user), &format!("import {} {IMAGE}", docker::archive(&image)?)).succeed()?;
        for user in [None, Some(&user)] {
            let has_rdma = |options: &str| {
                let words = format!(
                    "run --rm --runtime /usr/local/bin/gpushim --annotation gpushim/gpus=0 {options} {IMAGE} probe"
                );
                anyhow::Ok(fabric(&podman(user, &words).succeed()?.parse()?).0)
            };
            assert!(!has_rdma("--network none")?);
            assert!(has_rdma("--network host")?);
            if user.is_some() {
                assert!(has_rdma("--network slirp4netns")?);
                // With a user namespace, Podman connects the container after the runtime has made it.
                assert!(has_rdma("--network slirp4netns --userns keep-id")?);
                assert!(!has_rdma("--network none --userns keep-id")?);
            }
        }
        Ok(())
    });
}

#[test]
fn defaults_give_no_network_where_nerdctl_lists_none() {
    on_host(Nvswitch8, || {
        configure("[defaults]\nrdma = 'auto'")?;
        for (networks, has_rdma) in [(r#"["none"]"#, false), (r#"["bridge"]"#, true)] {
            let (report, _) = start(asking("gpus=0")?.annotate("nerdctl/networks", networks)?)?;
            assert_eq!(fabric(&report).0, has_rdma, "{networks}");
        }
        Ok(())
    });
}

#[test]
fn defaults_give_no_network_in_an_empty_namespace() {
    on_host(Nvswitch8, || {
        configure("[defaults]\nrdma = 'nearest'")?;
        run("ip netns add empty")?;
        let joined = asking("gpus=0")?;
        let (report, warnings) =
            start(joined.share_namespace("network", Some("/run/netns/empty"))?)?;
        assert_eq!((fabric(&report), &*warnings), ((false, false), ""));

        run("gpushimctl install enroot --config /etc/enroot")?;
        for enroot in Enroot::each(&image::small()?)? {
            for (wrapper, has_rdma) in [("", true), ("unshare --net", false)] {
                let wrapper = format!("{wrapper} env ENROOT_RESTRICT_DEV=y GPUSHIM_GPUS=0");
                let report = enroot.start(None, &wrapper, "probe")?.succeed()?.parse()?;
                assert_eq!(fabric(&report).0, has_rdma);
            }
        }
        Ok(())
    });
}
