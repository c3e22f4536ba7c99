//! Whatever happens to a container, its links and leases come back.

use std::collections::HashSet;
use std::sync::Mutex;

use crate::support::*;

/// Starts containers until the pool of 30 is empty, which shows that no lease was lost.
fn assert_clean(before: &str, image: &Path) -> Result<()> {
    assert_eq!(
        (host_network()?.as_str(), leases(), names("/run/gpushim/net/links")),
        (before, vec![], vec![])
    );
    let start = || Bundle::new(image)?.ask("rdma=nearest")?.script("sleep 600")?.start("gpushim");
    at_once(30, start).into_iter().collect::<Result<()>>()?;
    assert_eq!((leases().len(), start().is_err()), (30, true));
    Ok(())
}

fn with_a_pool_of_30() -> Result<(String, std::path::PathBuf)> {
    write(host::CONFIG, offer(FAST_INTERFACE, "10.200.0.0/19"))?;
    Ok((host_network()?, image::small()?))
}

#[test]
fn two_hundred_lives_twenty_at_a_time_never_share_an_address() {
    on_host(Pairs4, || {
        let (before, image) = with_a_pool_of_30()?;
        let live = Mutex::new(HashSet::new());
        let ten_lives = || {
            for _ in 0..10 {
                let bundle = Bundle::new(&image)?;
                bundle.ask("rdma=nearest")?.script("sleep 600")?.start("gpushim")?;
                let listed = run(&format!(
                    "gpushim exec {} ip -4 -o address show {FAST_INTERFACE}",
                    bundle.id
                ))?;
                let address = listed.split_whitespace().nth(3).context("no address")?.to_owned();
                assert!(live.lock().unwrap().insert(address.clone()), "{address} is live twice");
                run(&format!("gpushim kill {} KILL", bundle.id))?;
                live.lock().unwrap().remove(&address);
                run(&format!("gpushim delete --force {}", bundle.id))?;
                bundle.remove()?;
            }
            anyhow::Ok(())
        };
        at_once(20, ten_lives).into_iter().collect::<Result<()>>()?;
        assert_clean(&before, &image)
    });
}

#[test]
fn a_hook_that_is_killed_leaks_nothing() {
    on_host(Pairs4, || {
        let (before, image) = with_a_pool_of_30()?;
        run("ip netns add shared")?;
        let (plugin, real) = ("/opt/cni/bin/host-local", fs::read_link("/opt/cni/bin/host-local")?);
        let kill = "[ $CNI_COMMAND = DEL ] || { kill -9 $PPID; sleep 0.2; }";
        for script in [format!("{kill}; {}", real.display()), format!("{}; {kill}", real.display())]
        {
            write_program(plugin, format!("#!/bin/sh\n{script}"))?;
            for namespace in [None, Some("/run/netns/shared")] {
                let bundle = Bundle::new(&image)?;
                if namespace.is_some() {
                    bundle.share_namespace("network", namespace)?;
                }
                assert_has(&bundle.ask("rdma=nearest")?.command("gpushim run").fail()?, "killed");
                assert_eq!(
                    (leases(), run("ip -n shared -brief link")?.lines().count()),
                    (vec![], 1)
                );
            }
        }
        link(real, plugin)?;
        assert_clean(&before, &image)
    });
}

#[test]
fn a_lease_that_cannot_be_freed_now_is_freed_later() {
    on_host(Pairs4, || {
        let (before, image) = with_a_pool_of_30()?;
        let bundle = Bundle::new(&image)?;
        bundle.ask("rdma=nearest")?.script("sleep 600")?.start("gpushim")?;
        fs::rename("/opt/cni/bin/host-local", "/opt/cni/away")?;
        command(&format!("gpushim delete --force {}", bundle.id)).output()?;
        assert_eq!(leases().len(), 1);
        fs::rename("/opt/cni/away", "/opt/cni/bin/host-local")?;
        bundle.script("true")?.run()?;
        assert_clean(&before, &image)
    });
}
