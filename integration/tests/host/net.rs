//! Host interfaces in a container, and their addresses.

use gpushim_integration::host::network::{NEIGHBOUR_ADDRESS, cable};

use crate::support::*;

#[test]
fn a_child_has_the_parents_name_and_mtu_and_leaves_nothing() {
    on_host(Pairs4, || {
        let before = host_network()?;
        let bundle = asking(&format!("net={FAST_INTERFACE}"))?;
        let output = bundle
            .script(&format!("ip link; ping -c 1 -W 5 {NEIGHBOUR_ADDRESS} && probe"))?
            .run()?;
        assert_has(&output, "mtu 9000");
        let report: Report = output.parse()?;
        assert_eq!(report.interfaces[FAST_INTERFACE], "10.200.37.1/16");
        assert_eq!(report.var("NCCL_SOCKET_IFNAME"), Some("=enp94s0f1np1"));
        assert_eq!(
            (host_network()?, leases(), names("/run/gpushim/net/links")),
            (before, vec![], vec![])
        );
        Ok(())
    });
}

#[test]
fn in_the_hosts_namespace_nothing_is_attached_or_listed() {
    on_host(Pairs4, || {
        write(host::CONFIG, "")?;
        let host_namespace = format!("/proc/{}/ns/net", std::process::id());
        for path in [None, Some(&*host_namespace)] {
            let bundle = asking(&format!("rdma=nearest net={FAST_INTERFACE}"))?;
            bundle
                .share_namespace("network", path)?
                .edit(|config| config["linux"]["sysctl"] = json!({}))?;
            let report = bundle.probe()?;
            assert_eq!(report.interfaces[FAST_INTERFACE], "192.0.2.37/24");
            assert_eq!(report.var("NCCL_SOCKET_IFNAME"), Some("=enp94s0f1np1"));
        }
        assert!(!Path::new("/run/gpushim/net").exists());
        Ok(())
    });
}

#[test]
fn a_shared_namespace_is_attached_once_and_reclaimed_when_it_dies() {
    on_host(Pairs4, || {
        configure(&offer("eth0", "10.201.0.0/16"))?;
        run("ip netns add shared")?;
        run(&format!("ip -n shared link add {FAST_INTERFACE} type veth peer name other"))?;
        for _ in 0..2 {
            let bundle = asking(&format!("net={FAST_INTERFACE},eth0"))?;
            let report = bundle.share_namespace("network", Some("/run/netns/shared"))?.probe()?;
            assert_eq!(
                json!(report.interfaces),
                json!({ "gs0": "10.200.37.1/16", "gs1": "10.201.37.1/16" })
            );
            assert_eq!(report.var("NCCL_SOCKET_IFNAME"), Some("=gs0,gs1"));
        }
        assert_eq!(leases(), ["10.200.37.1", "10.201.37.1"]);

        run("ip netns delete shared")?;
        let next = asking("rdma=nearest")?;
        wait_until("the lease is reclaimed", || next.run().is_ok() && leases().is_empty())
    });
}

#[test]
fn containers_that_start_together_get_distinct_addresses_until_the_pool_is_full() {
    on_host(Pairs4, || {
        // Each host's slice has 8 addresses, of which 6 are usable.
        write(host::CONFIG, offer(FAST_INTERFACE, "10.200.0.0/21"))?;
        let image = image::small()?;
        let start = || {
            let bundle = Bundle::new(&image)?;
            bundle.ask("rdma=nearest")?.script("sleep 600")?.start("gpushim").map(|()| bundle)
        };
        let started = at_once(6, start).into_iter().collect::<Result<Vec<_>>>()?;
        let address = |bundle: &Bundle| {
            anyhow::Ok(
                run(&format!("gpushim exec {} probe", bundle.id))?.parse::<Report>()?.interfaces
                    [FAST_INTERFACE]
                    .clone(),
            )
        };
        let addresses =
            started.iter().map(address).collect::<Result<std::collections::HashSet<_>>>()?;
        assert_eq!(addresses.len(), 6);
        assert_has(
            &start().err().context("a seventh started")?.to_string(),
            "if the pool is full, give the [[network]] a larger one",
        );

        let freed = address(&started[0])?;
        run(&format!("gpushim delete --force {}", started[0].id))?;
        assert_eq!(address(&start()?)?, freed);
        Ok(())
    });
}

#[test]
fn a_create_that_fails_after_the_attach_leaks_nothing() {
    on_host(Pairs4, || {
        let bundle = asking("rdma=nearest")?;
        bundle
            .push("/hooks/createContainer", json!({ "path": "/bin/false" }))?
            .command("gpushim run")
            .fail()?;
        assert!(Path::new("/run/gpushim/net/leases").exists());
        assert_eq!((leases(), names("/run/gpushim/containers")), (vec![], vec![]));
        Ok(())
    });
}

#[test]
fn an_interface_that_cannot_be_attached_is_refused() {
    on_host(Pairs4, || {
        cable("enp94s0f0np0", 1500, "203.0.113.37/24", "203.0.113.1/24")?;
        let fast = || asking(&format!("net={FAST_INTERFACE}"));
        assert_refused(&asking("net=enp94s0f1np2")?, "did you mean \"enp94s0f1np1\"?")?;
        assert_refused(&asking("net=eth0")?, "eth0 is not listed")?;
        assert_refused(&asking("net=lo")?, "lo is not Ethernet")?;
        assert_refused(&asking("net=nearest")?, "add gpushim/rdma=nearest")?;
        for (config, cause) in [
            (offer("enp94*", "10.200.0.0/16"), "cannot share one subnet"),
            (offer(FAST_INTERFACE, "10.200.0.0/24"), "does not fit"),
            (
                "cni_dirs = ['/nowhere']".into(),
                "host-local, which leases addresses, is not in /nowhere",
            ),
            (
                format!("[[network]]\ninterface = '{FAST_INTERFACE}'\nipam.type = 'whereabouts'"),
                "whereabouts, which leases addresses, is not in /opt/cni/bin",
            ),
        ] {
            configure(&config)?;
            assert_refused(&fast()?, cause)?;
        }
        configure("")?;
        run(&format!("ip address flush dev {FAST_INTERFACE}"))?;
        assert_refused(&fast()?, "needs an IPv4 address")?;
        run(&format!("ip link set {FAST_INTERFACE} down"))?;
        assert_refused(&fast()?, "is down")
    });
}
