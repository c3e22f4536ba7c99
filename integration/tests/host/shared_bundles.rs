//! Containers that share a bundle, or a root filesystem, each get what they asked for.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::support::*;

/// Returns a bundle whose containers print a report and then stay up, each in a cgroup of its own.
pub fn shared(bundle: Bundle) -> Result<Bundle> {
    bundle.script("probe; exec sleep 600")?.edit(|config| {
        config["linux"]["cgroupsPath"] = Value::Null;
        config["linux"]["seccomp"] = Value::Null;
    })?;
    Ok(bundle)
}

/// Returns `words` for this bundle and ID. `request` has variables, as in `GPUS=0 PEERS=all`.
pub fn asking_command(words: &str, bundle: &Bundle, id: &str, request: &str) -> Command {
    let mut command = command(&format!("{words} --bundle {} {id}", bundle.dir.display()));
    let variables = request.split_whitespace().filter_map(|word| word.split_once('='));
    command.envs(variables.map(|(name, value)| (format!("GPUSHIM_{name}"), value)));
    command
}

fn spawn(words: &str, bundle: &Bundle, id: &str, request: &str) -> Result<Child> {
    Ok(asking_command(words, bundle, id, request).stdout(Stdio::piped()).spawn()?)
}

fn first_report(runtime: &mut Child) -> Result<Report> {
    let mut line = String::new();
    BufReader::new(runtime.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
    line.parse()
}

fn start(shim: &str, bundle: &Bundle, id: &str, request: &str) -> Result<Report> {
    let mut runtime = spawn(&format!("{shim} run --detach"), bundle, id, request)?;
    assert!(runtime.wait()?.success(), "{id} did not start");
    first_report(&mut runtime)
}

fn enter(id: &str) -> Result<Report> {
    // The shell adds the variables that it added for the first process.
    command(&format!("gpushim exec {id} sh -c")).arg("probe; true").succeed()?.parse()
}

#[test]
fn starts_at_the_same_time_each_get_their_own_gpu() {
    on_host(Pairs4, || {
        // These two are slow to read the bundle, which gives another start time to replace it.
        write_program("/usr/local/bin/late", "#!/bin/sh\nsleep 0.1; exec runc \"$@\"")?;
        write_program("/usr/local/bin/parent", "#!/bin/sh\nsleep 0.1; crun \"$@\"; exit")?;
        for runtime in ["runc", "crun", "late", "parent"] {
            let (words, bundle) = (shim_for(runtime)? + " run", shared(asking("")?)?);
            let mut runs = Vec::new();
            for (number, gpu) in [None, Some(0), Some(1), None, Some(2), Some(3)].iter().enumerate()
            {
                let request = gpu.map(|gpu| format!("GPUS={gpu}")).unwrap_or_default();
                let id = format!("{runtime}-{number}");
                runs.push((spawn(&words, &bundle, &id, &request)?, id, *gpu));
            }
            for (child, id, gpu) in &mut runs {
                let report = first_report(child)?;
                assert_eq!(report.cuda, gpu.and_then(|gpu| uuids(Pairs4, &[gpu])), "{id}");
                assert_eq!(report.gpu_minors().len(), gpu.iter().len(), "{id}");
            }
            for (mut child, id, _) in runs {
                run(&format!("gpushim kill {id} KILL"))?;
                child.wait()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_start_that_dies_does_not_hold_up_the_next() {
    on_host(Pairs4, || {
        // The sleep inherits the claim on the bundle, and outlives the runtime.
        write_program("/usr/local/bin/dying", "#!/bin/sh\nsleep 600 >/dev/null & kill -9 $$")?;
        let bundle = shared(asking("")?)?;
        let mut zombie = spawn(&(shim_for("dying")? + " run"), &bundle, "dead", "GPUS=0")?;
        assert!(first_report(&mut zombie).is_err());
        assert_eq!(start("gpushim", &bundle, "next", "GPUS=1")?.cuda, uuids(Pairs4, &[1]));
        assert!(!zombie.wait()?.success());
        Ok(())
    });
}

#[test]
fn the_claim_on_a_bundle_does_not_reach_the_container() {
    on_host(Pairs4, || {
        for (runtime, request) in [("runc", "gpus=0"), ("crun", "gpus=0"), ("runc", "")] {
            let bundle = asking(request)?;
            bundle.edit(|config| config["process"]["args"] = json!(["ls", "/proc/self/fd"]))?;
            let listed = bundle.command(&(shim_for(runtime)? + " run")).succeed()?;
            // The last one is the directory that `ls` is reading.
            assert_eq!(listed, "0\n1\n2\n3\n", "{runtime}");
        }
        Ok(())
    });
}

#[test]
fn an_exec_gets_its_own_containers_settings_whoever_edited_the_bundle_last() {
    on_host(Pairs4, || {
        let requests = ["GPUS=0 PEERS=all", "GPUS=1,2", "", "GPUS=1 PEERS=all"];
        for runtime in ["runc", "crun"] {
            let (shim, bundle) = (shim_for(runtime)?, shared(asking("")?)?);
            let mut started = Vec::new();
            for (number, request) in requests.iter().enumerate() {
                let id = format!("{runtime}-{number}");
                started.push((start(&shim, &bundle, &id, request)?, id));
                for (first, id) in &started {
                    let entered = enter(id)?;
                    assert_eq!((&entered.cuda, &entered.env), (&first.cuda, &first.env), "{id}");
                }
            }
            assert_eq!(started[0].0.cuda, uuids(Pairs4, &[0]));
        }
        Ok(())
    });
}

#[test]
fn a_shared_overlay_is_cleaned_after_its_last_container_even_if_state_is_wiped() {
    on_host(Pairs4, || {
        for wipe_after in [None, Some("a"), Some("b")] {
            let (first, second) = (shared(asking("")?)?, shared(asking("")?)?);
            second.edit(|config| config["root"]["path"] = json!(first.root()))?;
            for (bundle, id) in [(&first, "a"), (&second, "b")] {
                start("gpushim", bundle, id, "GPUS=2")?;
                if wipe_after == Some(id) {
                    fs::remove_dir_all("/run/gpushim")?;
                }
            }
            run("gpushim delete --force b")?;
            assert_eq!(run("runc exec a probe")?.parse::<Report>()?.cuda, uuids(Pairs4, &[2]));
            run("gpushim delete --force a")?;
            assert!(!first.root().join("usr/lib/gpushim").exists(), "{wipe_after:?}");
            assert_eq!(names("/run/gpushim/roots"), [""; 0]);
        }
        Ok(())
    });
}

#[test]
fn a_stop_leaves_the_overlay_alone_for_a_container_that_is_starting_on_it() {
    on_host(Pairs4, || {
        write_program(
            "/run/pause",
            "#!/bin/sh\n: >/run/paused; until [ -e /run/go ]; do /bin/sleep 0.01; done",
        )?;
        for is_wiped in [false, true] {
            let (first, second) = (shared(asking("")?)?, shared(asking("")?)?);
            second.edit(|config| config["root"]["path"] = json!(first.root()))?;
            // This hook runs after the runtime has mounted the driver, and before gpushim's.
            second.push("/hooks/createRuntime", json!({ "path": "/run/pause" }))?;
            start("gpushim", &first, "a", "GPUS=0")?;
            let mut starting = spawn("gpushim run", &second, "b", "GPUS=1")?;
            wait_until("the hook runs", || fs::remove_file("/run/paused").is_ok())?;
            if is_wiped {
                fs::remove_dir_all("/run/gpushim")?;
            }
            run("gpushim delete --force a")?;
            write("/run/go", "")?;
            assert_eq!(first_report(&mut starting)?.cuda, uuids(Pairs4, &[1]));
            run("gpushim kill b KILL")?;
            starting.wait()?;
            fs::remove_file("/run/go")?;
            assert!(!first.root().join("usr/lib/gpushim").exists());
        }
        Ok(())
    });
}

#[test]
fn the_stop_of_a_container_with_its_own_root_looks_at_no_other_process() {
    on_host(Pairs4, || {
        let image = image::small()?;
        for dir in ["/run/bundles/a", "/run/containerd/io.containerd.runtime.v2.task/moby/b"] {
            let bundle = Bundle::at(dir.into(), &image)?;
            bundle.ask("gpus=0")?.script("sleep 600")?.start("gpushim")?;
            run(&format!("strace -f -o /run/trace -e %file gpushim delete --force {}", bundle.id))?;
            let trace = fs::read_to_string("/run/trace")?;
            assert_has(&trace, ".gpushim-added");
            assert!(!trace.contains("/proc/1/root"), "{dir}");
            assert!(!bundle.root().join("usr/lib/gpushim").exists());
        }
        Ok(())
    });
}
