//! A process started by `exec` gets the settings of its container.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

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
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, 4096, hard)?;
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
fn an_exec_without_a_process_file_gets_the_settings_and_keeps_its_flags() {
    on_host(Nvswitch8, || {
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, 4096, hard)?;
        for (runtime, kept_groups) in [("runc", "8 0"), ("crun", "8")] {
            let (shim, bundle) = (shim_for(runtime)?, asking("gpus=2,5 peers=all rdma=nearest")?);
            bundle.env("KEPT=1")?.script("sleep 600")?.start(&shim)?;
            let exec = |flags: &str, script: &str| {
                let mut exec = command(&format!("{shim} exec {flags} {} sh -c", bundle.id));
                exec.arg(script);
                exec
            };

            let script = "id -u; id -G; pwd; ls /proc/self/fd | xargs; probe";
            let output = exec("-e A=a,b --cwd /tmp -u 7:8", script).succeed()?;
            let groups = format!("{kept_groups} {} {}", host::VIDEO_GROUP, host::RENDER_GROUP);
            assert_has(&output, &format!("7\n{groups}\n/tmp\n0 1 2 3\n"));
            let report: Report = output.parse()?;
            assert_eq!(report.cuda, uuids(Nvswitch8, &[2, 5]), "{runtime}");
            assert_eq!([report.var("A"), report.var("KEPT")], [Some("a,b"), Some("1")]);
            assert!(report.memlock >= hard, "{runtime}");

            let report: Report = exec("-e CUDA_VISIBLE_DEVICES=1", "probe").succeed()?.parse()?;
            assert_eq!(report.cuda, uuids(Nvswitch8, &[5]), "{runtime}");
            assert_has(&exec("-e CUDA_VISIBLE_DEVICES=3", "probe").fail()?, "names none of");
            assert_has(&exec("-u nobody", "probe").fail()?, "is not a numeric ID");

            let terminal = nix::pty::openpty(None, None)?;
            assert_has(&exec("-t", "tty").stdin(terminal.slave).succeed()?, "/dev/pts/0");

            let capabilities = |program: &str| {
                let words =
                    format!("{program} exec --cap CAP_SYS_NICE --no-new-privs {}", bundle.id);
                command(&words).args(["grep", "-E", "^(Cap|NoNew)", "/proc/self/status"]).succeed()
            };
            assert_eq!(capabilities(&shim)?, capabilities(runtime)?, "{runtime}");
        }
        Ok(())
    });
}

#[test]
fn a_process_file_can_be_used_again_and_for_another_container() {
    on_host(Nvswitch8, || {
        let (first, second) = (asking("gpus=1,2 peers=all")?, asking("gpus=6,7 peers=all")?);
        first.script("sleep 600")?.start("gpushim")?;
        second.script("sleep 600")?.start(&shim_for("crun")?)?;
        exec("gpushim", &first, &["CUDA_VISIBLE_DEVICES=0"])?;
        let file = first.dir.join("process.json");
        let before = fs::read(&file)?;
        for (bundle, gpu) in [(&first, 1), (&first, 1), (&second, 6)] {
            let line = format!("gpushim exec --process {} {}", file.display(), bundle.id);
            assert_eq!(run(&line)?.parse::<Report>()?.cuda, uuids(Nvswitch8, &[gpu]));
        }
        assert_eq!(fs::read(&file)?, before);
        Ok(())
    });
}

#[test]
fn an_exec_with_an_unknown_flag_gets_the_variables_as_flags() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=2 peers=all")?;
        bundle.script("sleep 600")?.start("gpushim")?;
        write_program("/usr/local/bin/newer", "#!/bin/sh\nshift 2; exec runc exec \"$@\"")?;
        let words = "exec --new=flag -e CUDA_VISIBLE_DEVICES=0";
        let report: Report =
            run(&format!("{} {words} {} probe", shim_for("newer")?, bundle.id))?.parse()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[2]));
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
