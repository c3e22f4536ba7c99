//! An `exec` never guesses when container state is lost, and a container can always be stopped.

use std::process::Command;

use crate::support::*;

const PROCESS: &str = "/run/process.json";

fn start(shim: &str, request: &str) -> Result<Bundle> {
    let bundle = asking(request)?;
    bundle.script("sleep 600")?.start(shim)?;
    Ok(bundle)
}

/// Returns an `exec` of `probe` with a process file, and one without.
fn execs(shim: &str, id: &str) -> Result<[Command; 2]> {
    let user = json!({ "uid": 0, "gid": 0 });
    let process = json!({ "args": ["probe"], "cwd": "/", "env": ["PATH=/usr/bin"], "user": user });
    write(PROCESS, process.to_string())?;
    let lines =
        [format!("{shim} exec --process {PROCESS} {id}"), format!("{shim} exec {id} probe")];
    Ok(lines.map(|line| command(&line)))
}

fn assert_execs_see(shim: &str, id: &str, gpus: &Option<Vec<String>>) -> Result<()> {
    for mut exec in execs(shim, id)? {
        assert_eq!(&exec.succeed()?.parse::<Report>()?.cuda, gpus, "{exec:?}");
    }
    Ok(())
}

fn stop(shim: &str, id: &str) -> Result<()> {
    let state = || command(&format!("{shim} state {id}"));
    assert_has(&state().succeed()?, "running");
    run(&format!("{shim} kill {id} KILL"))?;
    wait_until("it has stopped", || {
        state().succeed().is_ok_and(|state| state.contains("stopped"))
    })?;
    run(&format!("{shim} delete {id}"))?;
    state().fail().map(drop)
}

#[test]
fn after_a_wipe_an_edited_container_can_be_stopped_but_not_entered() {
    on_host(Pairs4, || {
        for runtime in ["runc", "crun"] {
            let shim = shim_for(runtime)?;
            let (edited, other) = (start(&shim, "gpus=2 peers=all")?, asking("")?);
            other.env("LOOKS_LIKE=--gpushim-hook")?.script("sleep 600")?.start(&shim)?;
            fs::remove_dir_all("/run/gpushim")?;
            for mut exec in execs(&shim, &edited.id)? {
                assert_has(&exec.fail()?, "its state is missing from /run/gpushim");
            }
            assert_has(&command(&format!("{shim} checkpoint {}", edited.id)).fail()?, "is missing");
            assert_execs_see(&shim, &other.id, &None)?;
            stop(&shim, &edited.id)?;
        }
        Ok(())
    });
}

#[test]
fn state_is_found_however_the_root_is_spelled() {
    on_host(Pairs4, || {
        for runtime in ["runc", "crun"] {
            let shim = shim_for(runtime)?;
            link(format!("/run/{runtime}"), "/run/alias")?;
            let spellings = [
                shim.clone(),
                format!("{shim} --root /run/{runtime}"),
                format!("{shim} --root /run/alias"),
            ];
            for at_create in &spellings {
                let bundle = start(at_create, "gpus=2 peers=all")?;
                for at_exec in &spellings {
                    assert_execs_see(at_exec, &bundle.id, &uuids(Pairs4, &[2]))?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn a_users_state_is_found_under_another_xdg_runtime_dir() {
    on_host(Pairs4, || {
        let (user, image) = (User::add()?, image::small()?);
        run("gpushimctl discover")?;
        user.command("runc spec --rootless").succeed()?;
        let path = user.home.join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path)?)?;
        config["process"]["terminal"] = false.into();
        config["process"]["args"] = json!(["sleep", "600"]);
        config["annotations"] = json!({ "gpushim/gpus": "2", "gpushim/peers": "all" });
        fs::write(path, config.to_string())?;
        user.command("cp -R").arg(image).arg("rootfs").succeed()?;

        let shim = "gpushim --root /var/home/runtime";
        let (mut runtime, log) = background(&mut user.command(&format!("{shim} run -d job")))?;
        assert!(runtime.wait()?.success(), "{}", fs::read_to_string(log)?);
        execs(shim, "job")?;
        let mut exec = user.command(&format!("{shim} exec --process {PROCESS} job"));
        let report: Report = exec.env("XDG_RUNTIME_DIR", &user.home).succeed()?.parse()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[2]));
        Ok(())
    });
}

#[test]
fn the_state_of_another_start_with_the_same_id_is_never_used() {
    on_host(Pairs4, || {
        // A create that failed has left its state, and plain runc then starts the ID.
        let (failed, mut plain) = (asking("gpus=0 peers=all")?, asking("")?);
        edit_only(&failed)?;
        let file =
            Path::new("/run/gpushim/containers").join(names("/run/gpushim/containers").concat());
        let stale = fs::read(&file)?;
        plain.id.clone_from(&failed.id);
        plain.script("sleep 600")?.start("runc")?;
        for mut exec in execs("gpushim", &plain.id)? {
            assert_eq!(exec.succeed()?.parse::<Report>()?.var("CUDA_VISIBLE_DEVICES"), None);
        }
        stop("gpushim", &plain.id)?;

        // Of two creates at once, the one that the runtime refuses can be the last to write the state.
        plain.ask("gpus=3 peers=all")?.start("gpushim")?;
        fs::write(file, stale)?;
        for mut exec in execs("gpushim", &plain.id)? {
            assert_has(&exec.fail()?, "restart it");
        }
        Ok(())
    });
}

#[test]
fn an_id_that_is_in_use_under_another_runtime_keeps_its_state() {
    on_host(Pairs4, || {
        let (first, mut namesake) =
            (start("gpushim", "gpus=1 peers=all")?, asking("gpus=2 peers=all")?);
        namesake.id.clone_from(&first.id);
        let crun = shim_for("crun")?;
        assert_has(&namesake.command(&format!("{crun} run")).fail()?, "exists under runc");
        command(&format!("{crun} delete --force {}", first.id)).output()?;
        assert_execs_see("gpushim", &first.id, &uuids(Pairs4, &[1]))
    });
}

#[test]
fn a_container_stays_with_the_runtime_that_started_it() {
    on_host(Pairs4, || {
        for (before, after) in
            [("'crun'", "'runc', 'crun'"), ("'runc'", "'crun'"), ("'crun'", "'gone'")]
        {
            for shim in ["gpushim", "gpushim --root /run/engine"] {
                configure(&format!("runtimes = [{before}]"))?;
                let [edited, other, wiped] =
                    [start(shim, "gpus=1 peers=all")?, start(shim, "")?, start(shim, "gpus=0")?];
                configure(&format!("runtimes = [{after}]"))?;
                assert_execs_see(shim, &edited.id, &uuids(Pairs4, &[1]))?;
                assert_execs_see(shim, &other.id, &None)?;
                stop(shim, &edited.id)?;
                fs::remove_dir_all("/run/gpushim")?;
                stop(shim, &other.id)?;
                stop(shim, &wiped.id)?;
            }
        }
        Ok(())
    });
}
