//! Nothing that gpushim obeys, runs or mounts can be replaced by another user.

use std::os::unix::net::UnixListener;

use crate::support::*;

/// Each way in which another user can come to control a file, with its undoing and its error.
fn each_way_to_open(path: &str, check: impl Fn(&str) -> Result<()>) -> Result<()> {
    let dir = Path::new(path).parent().context("no directory")?.display();
    for (change, undo, cause) in [
        (
            format!("chown 1000 {path}"),
            format!("chown 0 {path}"),
            format!("{path} does not belong"),
        ),
        (format!("chmod o+w {path}"), format!("chmod o-w {path}"), format!("can write {path}")),
        (format!("chown 1000 {dir}"), format!("chown 0 {dir}"), format!("{dir} does not belong")),
        (format!("chmod o+w {dir}"), format!("chmod o-w {dir}"), format!("can write {dir};")),
    ] {
        run(&change)?;
        check(&cause).with_context(|| change.clone())?;
        run(&undo)?;
    }
    Ok(())
}

/// Gives the host a /tmp of its own. The test's programs may be in the real one, so they are not run
/// afterwards, except through their mounts.
fn private_tmp() -> Result<()> {
    mount("tmpfs", "/tmp", "mode=1777")
}

fn as_user(id: u32, words: &str) -> std::process::Command {
    command(&format!("setpriv --reuid {id} --regid {id} --clear-groups {words}"))
}

/// The directories in which `id` has a cached discovery.
fn state_dirs(id: u32) -> Result<String> {
    run(&format!("find /tmp /run/user -name inventory.lock -uid {id} -printf %h,"))
}

#[test]
fn a_user_whose_name_in_tmp_is_taken_gets_a_state_directory_and_finds_it_again() {
    on_host(Pairs4, || {
        private_tmp()?;
        fs::create_dir_all("/run/user")?;
        as_user(1001, "mkdir -m 777 /tmp/gpushim-1000").succeed()?;
        as_user(1001, "ln -s /tmp/gpushim-1000 /tmp/gpushim-1000.1").succeed()?;
        as_user(1001, "touch /tmp/gpushim-1000.2").succeed()?;
        for listed in at_once(4, || as_user(1000, "gpushimctl list").succeed()) {
            assert_has(&listed?, &Pairs4.machine().gpus[0].uuid);
        }
        assert_eq!(state_dirs(1000)?, "/tmp/gpushim-1000.3,");

        // The other user gives the names up, and this one logs in.
        run("rm -r /tmp/gpushim-1000 /tmp/gpushim-1000.1 /tmp/gpushim-1000.2")?;
        run("install -d -o 1000 -m 700 /run/user/1000")?;
        for wrapper in ["", "unshare --map-root-user"] {
            let mut discover = as_user(1000, &format!("{wrapper} gpushimctl discover"));
            discover.env("XDG_RUNTIME_DIR", "/run/user/1000").succeed()?;
            assert_eq!(state_dirs(1000)?, "/tmp/gpushim-1000.3,");
        }
        Ok(())
    });
}

#[test]
fn a_users_state_directory_does_not_depend_on_the_environment() {
    on_host(Pairs4, || {
        private_tmp()?;
        run("install -d -o 1000 -m 700 /run/user/1000 /run/user/elsewhere")?;
        for value in ["/run/user/elsewhere", "", "/tmp", "/run/user/1000"] {
            as_user(1000, "gpushimctl discover").env("XDG_RUNTIME_DIR", value).succeed()?;
            assert_eq!(state_dirs(1000)?, "/run/user/1000/gpushim-1000,");
        }
        Ok(())
    });
}

#[test]
fn root_uses_no_state_directory_that_another_user_made() {
    on_host(Pairs4, || {
        asking("gpus=0")?.run()?;
        run("chmod 1777 /run")?;
        asking("gpus=0")?.run()?;
        run("chown -R 1000 /run/gpushim")?;
        assert_refused(&asking("gpus=0")?, "another user may have written /run/gpushim")?;
        asking("")?.run()?;
        run("rm -r /run/gpushim")?;
        asking("gpus=0")?.run().map(drop)
    });
}

#[test]
fn a_configuration_that_another_user_can_change_is_not_obeyed() {
    on_host(Pairs4, || {
        write_program("/opt/planted", "#!/bin/sh\ntouch /run/obeyed")?;
        configure("runtimes = ['/opt/planted']")?;
        each_way_to_open(host::CONFIG, |cause| {
            assert_refused(&asking("gpus=0")?, cause)?;
            let (_, warnings) = probe_with_warnings(&asking("")?)?;
            assert_has(&warnings, "runc: `runtimes` is ignored");
            assert_has(&warnings, cause);
            Ok(())
        })?;
        assert!(!Path::new("/run/obeyed").exists());

        // Root's group may write it, but no other.
        configure("")?;
        run(&format!("chmod g+w {}", host::CONFIG))?;
        asking("gpus=0")?.run()?;
        run(&format!("chgrp 1000 {}", host::CONFIG))?;
        assert_refused(&asking("gpus=0")?, "users other than root can write")?;
        assert_eq!(probe_with_warnings(&asking("")?)?.1, "");
        for script in ["GPUSHIM_CONFIG=/dev/null", "echo x=1 | GPUSHIM_CONFIG=/dev/stdin"] {
            let output = command("sh -c").arg(format!("{script} gpushimctl list")).output()?;
            let error = String::from_utf8(output.stderr)?;
            assert_eq!(error.contains("unknown"), script.contains("x=1"), "{error}");
            assert_eq!(output.status.success(), !script.contains("x=1"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_spec_or_its_hook_that_another_user_can_change_is_not_used() {
    on_host(Plain, || {
        let hook = json!({ "hookName": "createRuntime", "path": "/opt/hooks/hook" });
        let device = json!({ "name": "a", "containerEdits": { "hooks": [hook] } });
        let spec = json!({ "cdiVersion": "0.6.0", "kind": "site.test/dev", "devices": [device] });
        write("/etc/cdi/site.json", spec.to_string())?;
        write_program("/opt/hooks/hook", "#!/bin/sh\ncat >/dev/null")?;
        let bundle = || {
            let bundle = asking("")?;
            bundle.annotate("cdi.k8s.io/a", "site.test/dev=a")?;
            anyhow::Ok(bundle)
        };
        for path in ["/etc/cdi/site.json", "/opt/hooks/hook"] {
            each_way_to_open(path, |cause| assert_refused(&bundle()?, cause))?;
        }
        bundle()?.run().map(drop)
    });
}

#[test]
fn a_plugin_that_another_user_can_change_is_not_run() {
    on_host(Pairs4, || {
        let plugin = "/opt/cni/bin/host-local";
        write_program(plugin, "#!/bin/sh\ntouch /run/obeyed")?;
        each_way_to_open(plugin, |cause| {
            assert_refused(&asking("rdma=nearest")?, cause)?;
            assert_has(&String::from_utf8(command("gpushimctl doctor").output()?.stdout)?, cause);
            Ok(())
        })?;
        assert_eq!(
            (Path::new("/run/obeyed").exists(), names("/run/gpushim/net/links")),
            (false, vec![])
        );
        Ok(())
    });
}

#[test]
fn a_runtime_that_another_user_can_change_is_not_swapped_and_gets_no_devices() {
    on_host(Pairs4, || {
        let runtime = "/opt/runtime/sandbox";
        write_program(runtime, "#!/bin/sh\ntouch /run/obeyed; exec runc \"$@\"")?;
        each_way_to_open(runtime, |cause| {
            configure(&format!("runtimes = ['{runtime}', 'runc']"))?;
            assert_refused(&asking("gpus=0")?, cause)?;
            assert!(!Path::new("/run/obeyed").exists());

            assert_has(&String::from_utf8(command("gpushimctl doctor").output()?.stdout)?, cause);
            asking("")?.run()?;
            Ok(fs::remove_file("/run/obeyed")?)
        })
    });
}

#[test]
fn a_runtime_that_nobody_chose_is_passed_over_with_a_warning() {
    on_host(Pairs4, || {
        write_program("/usr/local/sbin/runc", "#!/bin/sh\ntouch /run/obeyed")?;
        run("chown 1000 /usr/local/sbin/runc")?;
        for request in ["", "gpus=0"] {
            let (_, warnings) = probe_with_warnings(&asking(request)?)?;
            assert_has(&warnings, "cannot trust /usr/local/sbin/runc");
        }
        assert!(!Path::new("/run/obeyed").exists());
        Ok(())
    });
}

#[test]
fn a_gpushimctl_that_another_user_can_change_is_not_run() {
    on_host(Pairs4, || {
        const CTL: &str = "/usr/local/bin/gpushimctl";
        nix::mount::umount(CTL)?;
        write_program(CTL, "#!/bin/sh\ntouch /run/obeyed")?;
        run(&format!("chown 1000 {CTL}"))?;
        assert_refused(&asking("gpus=0")?, "gpushimctl does not belong to root")?;
        assert!(!Path::new("/run/obeyed").exists());
        Ok(())
    });
}

#[test]
fn usr_local_may_belong_to_staff_while_that_is_empty_and_else_the_advice_installs() {
    on_host(Plain, || {
        write("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")?;
        write("/etc/group", "root:x:0:\nstaff:x:50:\n")?;
        write("/etc/nsswitch.conf", "passwd: files\ngroup: files systemd\n")?;
        run("chgrp 50 /usr/local /usr/local/bin")?;
        run("chmod 2775 /usr/local /usr/local/bin")?;
        let install_podman = "gpushimctl install podman --dry-run";
        run(install_podman)?;

        for (file, text) in [
            ("/etc/group", "staff:x:50:ann\n"),
            ("/etc/group", "games:x:50:\n"),
            ("/etc/passwd", "ann:x:1000:50::/home/ann:/bin/sh\n"),
            ("/etc/nsswitch.conf", "group: files sss\n"),
        ] {
            let before = fs::read(file)?;
            write(file, text)?;
            assert_has(&command(install_podman).fail()?, "copy both programs to /usr/bin and run");
            write(file, before)?;
        }
        write("/etc/group", "staff:x:50:ann\n")?;
        for name in ["gpushim", "gpushimctl"] {
            install(Path::new("/usr/local/bin").join(name), Path::new("/usr/bin").join(name))?;
        }
        assert_has(&run(&format!("/usr/bin/{install_podman}"))?, "/usr/bin/gpushim");
        Ok(())
    });
}

#[test]
fn a_program_that_another_user_can_change_is_not_given_to_an_engine() {
    on_host(Plain, || {
        for name in ["gpushim", "gpushimctl"] {
            install(Path::new("/usr/local/bin").join(name), Path::new("/opt/built").join(name))?;
        }
        run("chown 1000 /opt/built")?;
        let error = command("/opt/built/gpushimctl install podman").fail()?;
        assert_has(&error, "/opt/built does not belong to root");
        Ok(())
    });
}

#[test]
fn a_stored_driver_that_another_user_can_change_is_not_mounted() {
    on_host(Pairs4, || {
        run("install -d -o 1000 /var/lib/gpushim")?;
        let bundle = asking("gpus=0")?;
        assert_eq!(bundle.probe()?.cuda, uuids(Pairs4, &[0]));
        assert!(!bundle.config()?.to_string().contains("/var/lib/gpushim"));
        Ok(())
    });
}

#[test]
fn nothing_that_is_written_under_an_open_umask_is_open_to_others() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0 rdma=nearest")?;
        bundle.script("sleep 600")?;
        nix::sys::stat::umask(nix::sys::stat::Mode::empty());
        bundle.start("gpushim")?;
        run("gpushimctl generate")?;
        run("gpushimctl install podman")?;
        let dirs = "/run/gpushim /var/lib/gpushim /run/cdi /etc/containers";
        assert_eq!(run(&format!("find {dirs} ! -type l -perm /022"))?, "");
        let readable = as_user(1000, "find /run/gpushim -name *lock -readable").output()?.stdout;
        assert_eq!(String::from_utf8(readable)?, "");
        Ok(())
    });
}

/// Makes a runtime that replaces `path` with a link to a secret, after gpushim has made its checks.
fn swapping_runtime(path: &str) -> Result<String> {
    write("/run/secret/key", "the secret")?;
    let swap = format!("mv {path} {path}.old; ln -s /run/secret {path}");
    let script = format!("#!/bin/sh\n[ \"$1\" != run ] || {{ {swap}; }}\nexec runc \"$@\"");
    write_program("/usr/local/bin/swap", script)?;
    shim_for("swap")
}

#[test]
fn a_link_that_replaces_a_users_mps_directory_is_never_followed() {
    on_host(Pairs4, || {
        let runtimes = ["gpushim".into(), shim_for("crun")?];
        let bundles =
            at_once(5, || asking("gpus=0 mps=on")).into_iter().collect::<Result<Vec<_>>>()?;
        private_tmp()?;
        configure("[mps]\nshm_dir = '/tmp/own/shm'")?;
        write("/tmp/own/shm/server", "shared")?;
        fs::create_dir("/tmp/nvidia-mps")?;
        let _daemon = UnixListener::bind("/tmp/nvidia-mps/control")?;
        run("chown -R 1000 /tmp/nvidia-mps /tmp/own")?;
        let as_client = |number: usize, runtime: &str, script: &str| {
            let bundle = &bundles[number];
            bundle.script(script)?.edit(|config| config["process"]["user"]["uid"] = 1000.into())?;
            anyhow::Ok(bundle.command(&format!("{runtime} run")))
        };
        let works = "[ -S /tmp/nvidia-mps/control ] && ! touch /tmp/nvidia-mps/x && \
                     echo client >>/dev/shm/server";
        for (number, runtime) in runtimes.iter().enumerate() {
            as_client(number, runtime, works)?.succeed()?;
        }
        assert_eq!(fs::read_to_string("/tmp/own/shm/server")?, "sharedclient\nclient\n");

        for (number, path) in [(2, "/tmp/nvidia-mps"), (3, "/tmp/own/shm"), (4, "/tmp/own")] {
            let error = as_client(number, &swapping_runtime(path)?, "true")?.fail()?;
            assert_has(&error, "replaced by a link");
            fs::remove_file("/usr/local/bin/gpushim-swap")?;
            run(&format!("rm {path}"))?;
            run(&format!("mv {path}.old {path}"))?;
        }

        run("mv /tmp/nvidia-mps /tmp/moved")?;
        as_user(1000, "ln -s /tmp/moved /tmp/nvidia-mps").succeed()?;
        assert_has(&as_client(0, "gpushim", "true")?.fail()?, "/tmp/nvidia-mps is a link");
        Ok(())
    });
}

#[test]
fn a_link_that_replaces_a_daemons_socket_is_never_followed() {
    on_host(Pairs4, || {
        let socket = "/run/nvidia-persistenced/socket";
        run("install -d -o 1000 /run/nvidia-persistenced")?;
        let _daemon = UnixListener::bind(socket)?;
        let bundle = asking("gpus=0")?;
        bundle.script(&format!("[ -S {socket} ]"))?.run()?;
        assert!(!bundle.root().join("run/nvidia-persistenced").exists());

        bundle.script(&format!("[ -L {socket} ] && ! cat {socket}/key"))?;
        bundle.command(&format!("{} run", swapping_runtime(socket)?)).succeed().map(drop)
    });
}
