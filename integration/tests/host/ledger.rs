//! The ledger harms nobody else: it deletes only its own links, and a broken IPAM plugin holds up only
//! the container that uses it.

use std::process::{Child, Stdio};

use gpushim_integration::host::network::cable;

use crate::support::*;

const LINKS: &str = "/run/gpushim/net/links";
/// A second interface, whose addresses come from the plugin that a test writes.
const OTHER: &str = "rail1";
const ADDRESS: &str = r#"echo '{"ips":[{"address":"10.9.0.5/24"}]}'"#;
/// Waits until the test creates /run/go.
const HANG: &str = "until [ -e /run/go ]; do sleep 0.05; done";

/// Gives `OTHER` a plugin that runs these scripts, and logs each call's verb in /run/calls.
fn other_plugin(add: &str, del: &str) -> Result<()> {
    if run(&format!("ip link show {OTHER}")).is_err() {
        cable(OTHER, 1500, "203.0.113.37/24", "203.0.113.1/24")?;
    }
    configure(&format!("[[network]]\ninterface = '{OTHER}'\nipam.type = 'own'"))?;
    let script = format!(
        "#!/bin/sh\necho $CNI_COMMAND >>/run/calls\nif [ $CNI_COMMAND = ADD ]; then\n{add}\nelse\n{del}\nfi"
    );
    write_program("/opt/cni/bin/own", script)
}

fn calls(verb: &str) -> usize {
    fs::read_to_string("/run/calls").unwrap_or_default().matches(verb).count()
}

fn fast() -> Result<Bundle> {
    asking(&format!("net={FAST_INTERFACE}"))
}

fn other() -> Result<Bundle> {
    asking(&format!("net={OTHER}"))
}

fn in_namespace(bundle: Bundle, name: &str) -> Result<Bundle> {
    bundle.share_namespace("network", Some(&format!("/run/netns/{name}")))?;
    Ok(bundle)
}

fn spawn(bundle: &Bundle) -> Result<Child> {
    Ok(bundle.command("gpushim run").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?)
}

fn child_index() -> Result<u32> {
    let link: Value = serde_json::from_str(&run(&format!("ip -json link show {FAST_INTERFACE}"))?)?;
    Ok(link[0]["ifindex"].as_u64().context("no index")? as u32 + 20_000)
}

fn only_entry() -> Result<(std::path::PathBuf, Value)> {
    let path = Path::new(LINKS).join(names(LINKS).concat());
    let entry = serde_json::from_slice(&fs::read(&path)?)?;
    Ok((path, entry))
}

/// Counts the live processes whose command line has `text`.
fn processes(text: &str) -> usize {
    let line = |pid: &String| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    names("/proc").iter().filter(|pid| String::from_utf8_lossy(&line(pid)).contains(text)).count()
}

fn wait_until_nothing_is_left() -> Result<()> {
    wait_until("the ledger is empty", || {
        names(LINKS).is_empty() && leases().is_empty() && processes("--gpushim-hook") == 0
    })
}

#[test]
fn a_link_that_has_the_childs_index_is_kept_and_the_child_takes_another() {
    on_host(Pairs4, || {
        run("ip netns add pod")?;
        run(&format!("ip -n pod link add eth0 index {} type veth peer name far", child_index()?))?;
        let before = run("ip -n pod link")?;

        other_plugin("exit 1", "true")?;
        let both = in_namespace(asking(&format!("net={FAST_INTERFACE},{OTHER}"))?, "pod")?;
        assert_has(&both.command("gpushim run").fail()?, "cannot attach rail1");
        assert_eq!((run("ip -n pod link")?, names(LINKS), leases()), (before, vec![], vec![]));

        let first = in_namespace(fast()?, "pod")?.probe()?;
        let second = in_namespace(fast()?, "pod")?.probe()?;
        assert_eq!((&second.interfaces, leases().len()), (&first.interfaces, 1));
        assert_eq!(second.interfaces.keys().collect::<Vec<_>>(), [FAST_INTERFACE]);
        assert_eq!(second.var("NCCL_SOCKET_IFNAME"), Some("=enp94s0f1np1"));
        assert_has(&run("ip -n pod link")?, "eth0");
        Ok(())
    });
}

#[test]
fn a_namespace_that_takes_over_a_dead_ones_id_keeps_its_links() {
    on_host(Pairs4, || {
        let index = child_index()?;
        let veth = format!("ip -n heir link add eth0 index {index} type veth peer name far");
        let macvlan = format!(
            "ip link add eth0x link {FAST_INTERFACE} index {index} netns heir type macvlan"
        );
        for (make_link, is_marked) in
            [(&veth, true), (&veth, false), (&macvlan, true), (&macvlan, false)]
        {
            let bundle = fast()?;
            bundle.script("sleep 600")?.start("gpushim")?;
            let (path, mut entry) = only_entry()?;
            if !is_marked {
                entry["mark"] = Value::Null;
                write(path, entry.to_string())?;
            }
            run(&format!("gpushim kill {} KILL", bundle.id))?;
            run("ip netns add heir")?;
            let take_id = format!("ip netns set heir {}", entry["namespaceId"]);
            wait_until("the ID is free", || run(&take_id).is_ok())?;
            run(make_link)?;

            run(&format!("gpushim delete --force {}", bundle.id))?;
            assert_has(&run("ip -n heir link")?, "eth0");
            run("ip netns delete heir")?;
            wait_until("the lease is freed", || {
                fast().and_then(|next| next.run()).is_ok() && leases().is_empty()
            })?;
        }
        wait_until_nothing_is_left()
    });
}

#[test]
fn a_link_that_its_container_has_changed_keeps_its_address() {
    on_host(Pairs4, || {
        run("ip netns add pod")?;
        in_namespace(fast()?, "pod")?.run()?;
        run(&format!("ip -n pod link set {FAST_INTERFACE} down"))?;
        run(&format!("ip -n pod link set {FAST_INTERFACE} name mine group 7 up"))?;
        assert_ne!(fast()?.probe()?.interfaces[FAST_INTERFACE], "10.200.37.1/16");
        assert_eq!(leases(), ["10.200.37.1"]);
        let report = in_namespace(fast()?, "pod")?.probe()?;
        assert_eq!(report.var("NCCL_SOCKET_IFNAME"), Some("=mine"));

        // A link that is gone is attached again.
        run("ip -n pod link delete mine")?;
        assert!(in_namespace(fast()?, "pod")?.probe()?.interfaces.contains_key(FAST_INTERFACE));
        assert_eq!(leases().len(), 1);
        Ok(())
    });
}

#[test]
fn a_plugin_that_hangs_holds_up_only_its_own_start() {
    on_host(Pairs4, || {
        other_plugin(&format!("{HANG}; {ADDRESS}"), "true")?;
        let running = fast()?;
        running.script("sleep 600")?.start("gpushim")?;
        run("ip netns add pod")?;
        let mut waiting = spawn(&in_namespace(other()?, "pod")?)?;
        wait_until("the plugin is called", || calls("ADD") == 1)?;

        fast()?.run()?;
        run(&format!("gpushim delete --force {}", running.id))?;
        assert_eq!(leases(), [""; 0]);
        in_namespace(fast()?, "pod")?.run()?;
        assert_eq!((waiting.try_wait()?, calls("DEL")), (None, 0));

        write("/run/go", "")?;
        assert!(waiting.wait()?.success());
        Ok(())
    });
}

#[test]
fn a_lease_whose_release_hangs_is_freed_in_the_background() {
    on_host(Pairs4, || {
        other_plugin(ADDRESS, &format!("{HANG}; echo FREED >>/run/calls"))?;
        // The container's own stop gives up on the plugin, and hands the lease over.
        other()?.command("gpushim run").output()?;
        wait_until("the plugin is called again", || calls("DEL") == 2)?;

        fast()?.run()?;
        other()?.script("sleep 600")?.start("gpushim")?;
        assert_eq!((calls("DEL"), calls("FREED"), names(LINKS).len()), (2, 0, 2));

        write("/run/go", "")?;
        wait_until("the lease is freed", || names(LINKS).len() == 1)?;
        assert_eq!(calls("FREED"), 1);
        wait_until("nothing runs", || processes("--gpushim-hook") == 0)
    });
}

#[test]
fn a_start_does_not_wait_for_the_old_lease_of_another_network() {
    on_host(Pairs4, || {
        other_plugin(ADDRESS, HANG)?;
        run("ip netns add pod")?;
        in_namespace(other()?, "pod")?.run()?;
        run(&format!("ip -n pod link delete {OTHER}"))?;

        fast()?.run()?;
        wait_until("the plugin is called", || calls("DEL") > 0)?;
        // A start that had waited would have given up, and marked the entry as unlinked.
        assert_eq!((calls("DEL"), &only_entry()?.1["stage"]), (1, &json!("attached")));
        write("/run/go", "")?;
        wait_until_nothing_is_left()
    });
}

#[test]
fn the_processes_that_a_plugin_leaves_hold_up_nothing() {
    on_host(Pairs4, || {
        let leave = "sleep 611 & setsid sleep 612 &\nsleep 0.1";
        other_plugin(&format!("{leave}; {ADDRESS}"), leave)?;
        other()?.run()?;
        other()?.run()?;
        wait_until("its children are killed", || processes("sleep\u{0}611") == 0)?;
        wait_until_nothing_is_left()
    });
}

#[test]
fn a_plugin_that_answers_wrongly_gives_a_short_error_and_leaves_nothing() {
    on_host(Pairs4, || {
        for (add, cause) in [
            ("yes", "printed more than 16 MiB"),
            ("yes >&2", "printed more than 16 MiB"),
            ("yes | head -c 1000000 >&2; exit 1", "exit status: 1"),
            ("echo nonsense", "gave no CNI result"),
            ("echo '{}'", "gave no address"),
            ("kill -9 $$", "SIGKILL"),
        ] {
            other_plugin(add, "true")?;
            let error = other()?.command("gpushim run").fail()?;
            assert_has(&error, cause);
            assert!(error.len() < 5000, "{add}: {} bytes", error.len());
            assert_eq!((names(LINKS), calls("DEL")), (vec![], calls("ADD")), "{add}");
        }
        wait_until("the flood ends", || processes("yes") == 0)
    });
}

#[test]
fn a_typing_error_in_ipam_leaves_no_entry() {
    on_host(Pairs4, || {
        let with_subnet = |subnet: &str| {
            let ipam = format!("{{ type = 'host-local', ranges = [[{{ subnet = '{subnet}' }}]] }}");
            write(host::CONFIG, format!("[[network]]\ninterface = 'enp*'\nipam = {ipam}"))
        };
        run("ip netns add pod")?;
        with_subnet("10.9.0.0/42")?;
        for bundle in [fast()?, in_namespace(fast()?, "pod")?] {
            assert_has(&bundle.command("gpushim run").fail()?, "10.9.0.0/42");
            assert_eq!(names(LINKS), [""; 0]);
        }

        // An earlier release has left such an entry for each start that failed.
        let old = concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/5bb4d72/net/links");
        let mut entry: Value =
            serde_json::from_slice(&fs::read(Path::new(old).join(names(old).concat()))?)?;
        (entry["stage"], entry["index"]) = ("unlinked".into(), child_index()?.into());
        entry["lease"]["network"]["ipam"]["ranges"][0][0]["subnet"] = "10.9.0.0/42".into();
        write(Path::new(LINKS).join("1-old"), entry.to_string())?;
        with_subnet("10.9.0.0/24")?;
        fast()?.run()?;
        wait_until_nothing_is_left()
    });
}

#[test]
fn a_lease_that_is_freed_late_is_not_that_of_the_next_attempt() {
    on_host(Pairs4, || {
        let held = "/run/held/$CNI_CONTAINERID";
        let take = format!("mkdir -p {held}; [ -e /run/go ] || kill -9 $$; {ADDRESS}");
        other_plugin(&take, &format!("[ -e /run/may-free ] && rmdir {held}"))?;
        run("ip netns add pod")?;
        in_namespace(other()?, "pod")?.command("gpushim run").fail()?;
        write("/run/go", "")?;
        in_namespace(other()?, "pod")?.run()?;
        assert_eq!(names("/run/held").len(), 2);

        write("/run/may-free", "")?;
        wait_until("the first lease is freed", || {
            fast().and_then(|next| next.run()).is_ok() && names(LINKS).len() == 1
        })?;
        assert_eq!(json!(names("/run/held")), json!([only_entry()?.1["lease"]["holder"]]));
        Ok(())
    });
}

#[test]
fn a_dhcp_lease_is_freed_when_its_namespaces_name_passes_to_another() {
    on_host(Pairs4, || {
        write_program("/opt/cni/bin/dhcp", format!("#!/bin/sh\n{ADDRESS}"))?;
        write(host::CONFIG, "[[network]]\ninterface = 'enp*'\nipam.type = 'dhcp'")?;
        run("ip netns add pod")?;
        // This bind keeps the namespace alive, as the DHCP daemon does.
        install("/run/netns/pod", "/run/pinned")?;
        in_namespace(fast()?, "pod")?.run()?;
        run("ip netns delete pod")?;
        run("ip netns add pod")?;
        fast()?.run()?;
        assert_eq!(names(LINKS), [""; 0]);
        assert!(!run("nsenter --net=/run/pinned ip link")?.contains(FAST_INTERFACE));
        Ok(())
    });
}

#[test]
fn the_children_of_a_plugin_die_with_a_killed_hook() {
    on_host(Pairs4, || {
        other_plugin("(sleep 613; touch /run/late) & sleep 0.1; kill -9 $PPID; wait", "true")?;
        assert_has(&other()?.command("gpushim run").fail()?, "killed");
        wait_until("its children are killed", || processes("sleep\u{0}613") == 0)?;
        assert_eq!((names(LINKS), calls("DEL")), (vec![], 1));
        assert!(!Path::new("/run/late").exists());
        Ok(())
    });
}

#[test]
fn an_address_that_host_local_was_killed_while_taking_is_freed() {
    on_host(Pairs4, || {
        fast()?.run()?;
        let (plugin, real) = ("/opt/cni/bin/host-local", "/opt/cni/bin/real");
        fs::rename(plugin, real)?;
        let take = ": >/run/gpushim/net/leases/gpushim/10.200.37.9; kill -9 $$";
        write_program(plugin, format!("#!/bin/sh\n[ $CNI_COMMAND = ADD ] || exec {real}\n{take}"))?;
        fast()?.command("gpushim run").fail()?;
        assert_eq!((names(LINKS), leases()), (vec![], vec![]));
        Ok(())
    });
}

/// strace kills the hook at its first, second and each later use of one of the system calls that change
/// a link, the ledger or a lease.
#[test]
fn a_kill_at_any_step_of_an_attach_or_a_release_leaks_nothing() {
    on_host(Pairs4, || {
        let before = host_network()?;
        for stage in ["createRuntime", "poststop"] {
            let mut kills = 0;
            for call in ["sendto", "/^rename", "/^unlink", "/^clone"] {
                for count in 1.. {
                    let (bundle, log) = (fast()?, scratch_dir("strace")?.join("log"));
                    edit_only(&bundle)?;
                    let inject = format!("inject={call}:signal=KILL:when={count}");
                    let strace = ["/usr/bin/strace", "-o", &log.to_string_lossy(), "-e", &inject];
                    bundle.wrap_hook(stage, &strace)?.command("runc run").output()?;
                    bundle.remove()?;
                    if !fs::read_to_string(log)?.contains("killed by SIGKILL") {
                        break;
                    }
                    kills += 1;
                }
            }
            assert!(kills >= 4, "{stage} was killed {kills} times");
        }
        wait_until("every lease is freed", || {
            fast().and_then(|next| next.run()).is_ok() && names(LINKS).is_empty()
        })?;
        assert_eq!((leases(), host_network()?), (vec![], before));
        Ok(())
    });
}
