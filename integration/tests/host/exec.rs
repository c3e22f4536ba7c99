//! A process started by `exec` gets the settings of its container.

use crate::support::*;

fn exec(runtime: &str, bundle: &Bundle, env: &[&str]) -> Result<std::process::Command> {
    let file = bundle.dir.join("process.json");
    let env = [&["PATH=/usr/bin:/bin"], env].concat();
    write(
        &file,
        json!({ "args": ["probe"], "cwd": "/", "env": env, "user": { "uid": 1000, "gid": 0 } })
            .to_string(),
    )?;
    Ok(command(&format!("{runtime} exec --process {} {}", file.display(), bundle.id)))
}

#[test]
fn exec_gets_the_containers_variables_and_limits() {
    on_host(Nvswitch8, || {
        let (_, hard) =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK)?;
        nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_MEMLOCK, 4096, hard)?;
        for runtime in ["runc", "youki", "crun"] {
            let (shim, bundle) = (shim_for(runtime)?, asking("gpus=2,5 peers=all rdma=nearest")?);
            bundle.script("sleep 600")?.start(&shim)?;
            let report: Report = exec(&shim, &bundle, &[])?.succeed()?.parse()?;
            assert_eq!(report.cuda, uuids(Nvswitch8, &[2, 5]), "{runtime}");
            assert!(report.memlock >= hard, "{runtime}");
            let plain: Report = run(&format!("{shim} exec {} probe", bundle.id))?.parse()?;
            assert_eq!(plain.cuda, report.cuda, "{runtime}");
        }
        Ok(())
    });
}

#[test]
fn an_execs_own_choice_counts_within_the_own_gpus() {
    on_host(Nvswitch8, || {
        let bundle = asking("gpus=2,5 peers=all")?;
        bundle.script("sleep 600")?.start("gpushim")?;
        let report: Report =
            exec("gpushim", &bundle, &["CUDA_VISIBLE_DEVICES=1"])?.succeed()?.parse()?;
        assert_eq!(report.cuda, uuids(Nvswitch8, &[5]));
        assert_has(
            &exec("gpushim", &bundle, &["CUDA_VISIBLE_DEVICES=3"])?.fail()?,
            "names none of the container's own",
        );
        Ok(())
    });
}

#[test]
fn container_state_belongs_to_one_root_and_one_live_container() {
    on_host(Pairs4, || {
        let first = asking("gpus=1 peers=all")?;
        first.script("sleep 600")?.start("gpushim")?;
        let mut namesake = asking("gpus=2 peers=all")?;
        namesake.id.clone_from(&first.id);
        assert_has(&namesake.command("gpushim run").fail()?, "exists");
        namesake.command("gpushim --root /run/other run").succeed()?;

        let report: Report = exec("gpushim", &first, &[])?.succeed()?.parse()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[1]));
        Ok(())
    });
}

#[test]
fn the_state_of_a_create_that_failed_does_not_stay() {
    on_host(Pairs4, || {
        let (reused, removed) = (asking("gpus=0 peers=all")?, asking("gpus=0")?);
        edit_only(&reused)?;
        edit_only(&removed)?;
        assert_eq!(names("/run/gpushim/containers").len(), 2);
        removed.remove()?;

        reused.ask("gpus=none peers=none")?.script("sleep 600")?.start("gpushim")?;
        let report: Report = exec("gpushim", &reused, &[])?.succeed()?.parse()?;
        assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), None);
        asking("gpus=0")?.run()?;
        assert_eq!(names("/run/gpushim/containers"), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_create_with_a_live_containers_id_changes_nothing_for_that_container() {
    on_host(Pairs4, || {
        let live = asking("")?;
        live.script("sleep 600")?.start("gpushim")?;
        let mut second = asking("gpus=0 peers=all")?;
        second.id = live.id.clone();
        second.command("gpushim run").fail()?;
        let report: Report = exec("gpushim", &live, &[])?.succeed()?.parse()?;
        assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), None);
        Ok(())
    });
}
