//! Docker, with Debian's unit and `dockerd --validate`.

use std::process::Child;

use gpushim_integration::docker::{self, CONFIG, docker};

use super::steps::*;
use crate::support::*;

const UNIT: &str = "/usr/lib/systemd/system/docker.service";
const DROP_IN: &str = "/etc/systemd/system/docker.service.d/site.conf";
const DEFAULTS: &str = "/etc/default/docker";

fn add_docker() -> Result<()> {
    write(UNIT, fs::read(host::tool("docker")?.join(&UNIT[1..]))?)?;
    docker::configure()
}

fn validate(flags: &str) -> Result<()> {
    run(&format!("dockerd --validate {flags}")).map(drop)
}

fn start(flags: &str) -> Result<Child> {
    let mut dockerd = command(&format!("dockerd --bridge none --iptables=false {flags}"));
    Ok(start_daemon(&mut dockerd, || docker("version").succeed().is_ok())?.0)
}

fn stop(mut daemon: Child) -> Result<()> {
    run(&format!("kill {}", daemon.id()))?;
    Ok(daemon.wait().map(drop)?)
}

/// The program of the running daemon's default runtime.
fn default_program() -> Result<Value> {
    let info: Value = serde_json::from_str(&docker("info --format json").succeed()?)?;
    Ok(info["Runtimes"][info["DefaultRuntime"].as_str().context("no default")?]["path"].clone())
}

#[test]
fn a_default_runtime_flag_is_found_wherever_systemd_takes_it_from() {
    on_host(Plain, || {
        let flag = "--default-runtime runc";
        let exec = format!("[Service]\nExecStart=\nExecStart=/usr/bin/dockerd \\\n  {flag}\n");
        for (path, text) in [
            (UNIT, exec.clone()),
            ("/etc/systemd/system/docker.service", exec.clone()),
            (DROP_IN, exec.replace('\n', "\r\n")),
            ("/run/systemd/system/docker.service.d/a.conf", exec.clone()),
            (DROP_IN, format!("[Service]\nEnvironment=A=b \"DOCKER_OPTS=-D {flag}\"\n")),
            (DEFAULTS, format!("# Options\nDOCKER_OPTS=\"-D \\\n {flag}\"\n")),
        ] {
            add_docker()?;
            write(path, text)?;
            let reload = if path == DEFAULTS { "" } else { " and run `systemctl daemon-reload`" };
            let advice = format!("--default-runtime from {path}{reload}, or leave out --default");
            assert_advised("install docker --default", &advice)?;
            ctl("install docker")?;
            validate(flag)?;

            replace_in(path, flag, "")?;
            ctl("install docker --default")?;
            validate("")?;
            // This is what the refusal prevented.
            assert!(validate(flag).is_err());
            ctl("uninstall")?;
            fs::remove_file(path)?;
        }
        Ok(())
    });
}

#[test]
fn a_flag_that_systemd_does_not_pass_is_no_obstacle() {
    on_host(Plain, || {
        add_docker()?;
        let exec = |flags| format!("[Service]\nExecStart=\nExecStart=/usr/bin/dockerd {flags}\n");
        let flagged = exec("--default-runtime=runc");
        write(DEFAULTS, "DOCKER_OPTS=--default-runtime=runc\n")?;
        write("/usr/lib/systemd/system/docker.service.d/a.conf", &flagged)?;
        write("/usr/lib/systemd/system/docker.service.d/site.conf", &flagged)?;
        write("/etc/systemd/system/docker.service.d/z.conf.bak", &flagged)?;
        write(DROP_IN, exec("-D"))?;
        ctl("install docker --default")?;
        assert_has(&fs::read_to_string(CONFIG)?, "\"default-runtime\": \"gpushim\"");
        Ok(())
    });
}

#[test]
fn a_runtime_from_flags_is_replaced_and_comes_back() {
    on_host(Plain, || {
        add_docker()?;
        let flags = "--add-runtime=nvidia=/usr/sbin/runc --default-runtime=nvidia";
        write(DEFAULTS, format!("DOCKER_OPTS='{flags}'"))?;
        let before = engine_files()?;
        assert_advised("install docker --name runc", "use --default in place of --name")?;
        ctl("install docker --name nvidia --default")?;
        let daemon = start(flags)?;
        assert_eq!(default_program()?, PROGRAM);
        ctl("uninstall")?;
        assert_eq!(engine_files()?, before);
        stop(daemon)
    });
}

#[test]
fn a_flag_that_needs_the_runtime_stops_its_removal() {
    on_host(Plain, || {
        add_docker()?;
        write(CONFIG, r#"{"default-runtime": "runc"}"#)?;
        write(DEFAULTS, "DOCKER_OPTS=--default-runtime=runc")?;
        assert_advised("install docker", "will not start with both")?;
        write(DEFAULTS, "")?;
        ctl("install docker --default")?;
        write(DEFAULTS, "DOCKER_OPTS=--default-runtime=gpushim")?;
        follow_doctor("docker", "will not start")?;
        validate("--default-runtime=gpushim")?;

        let advice = format!("first remove --default-runtime from {DEFAULTS}");
        assert_advised("uninstall", &advice)?;
        assert_advised("install docker --name other", &advice)?;
        write(DEFAULTS, "")?;
        ctl("uninstall")?;
        assert!(!engine_files()?.contains("gpushim"));
        Ok(())
    });
}

#[test]
fn docker_starts_after_an_uninstall_that_follows_the_removal_of_nvidias_toolkit() {
    on_host(Plain, || {
        add_docker()?;
        let edit = |change: &dyn Fn(&mut Value)| {
            let mut settings = serde_json::from_slice(&fs::read(CONFIG)?)?;
            change(&mut settings);
            write(CONFIG, settings.to_string())
        };
        edit(&|settings| {
            settings["default-runtime"] = "nvidia".into();
            settings["runtimes"] = json!({ "nvidia": { "path": "nvidia-container-runtime" } });
        })?;
        ctl("install docker --default")?;
        assert_has(&ctl("uninstall")?, "nvidia-container-runtime, which is missing");

        ctl("install docker --default")?;
        edit(&|settings| settings["runtimes"] = json!({ "gpushim": { "path": PROGRAM } }))?;
        ctl("uninstall")?;
        let daemon = start("")?;
        assert_eq!(default_program()?, "runc");
        stop(daemon)
    });
}

#[test]
fn crun_does_not_come_back_as_the_default_without_its_entry() {
    on_host(Plain, || {
        let crun = r#""crun": {"path": "/usr/bin/crun"}"#;
        write(CONFIG, format!(r#"{{"default-runtime": "crun", "runtimes": {{{crun}}}}}"#))?;
        ctl("install docker --default")?;
        replace_in(CONFIG, &format!("{crun},"), "")?;
        ctl("uninstall")?;
        assert_eq!(serde_json::from_slice::<Value>(&fs::read(CONFIG)?)?, json!({ "runtimes": {} }));
        validate("")
    });
}

#[test]
fn an_install_after_the_removal_of_nvidias_hook_takes_its_place() {
    on_host(Plain, || {
        let hook = "nvidia-container-runtime-hook";
        write_program(format!("/usr/bin/{hook}"), "#!/bin/sh\n")?;
        assert_has(&ctl("install docker")?, "If you remove NVIDIA's toolkit, run this again");
        fs::remove_file(format!("/usr/bin/{hook}"))?;
        ctl("install docker")?;
        assert_eq!(on_path(hook).context(hook)?.canonicalize()?, Path::new(PROGRAM));
        Ok(())
    });
}

#[test]
fn a_daemon_that_no_unit_has_started_is_asked_for_its_flags() {
    on_host(Plain, || {
        docker::configure()?;
        let daemon = start("--default-runtime runc")?;
        let advice = "restart the daemon without --default-runtime";
        assert_advised("install docker --default", advice)?;
        // The package brings its unit to a host without systemd too.
        add_docker()?;
        assert_advised("install docker --default", advice)?;
        stop(daemon)?;
        ctl("install docker --default")?;
        validate("")
    });
}

#[test]
fn the_file_that_a_flag_names_is_edited_and_never_removed() {
    on_host(Plain, || {
        add_docker()?;
        ctl("install docker")?;
        let (file, flag) = ("/etc/site/docker.json", "--config-file /etc/site/docker.json");
        write(DEFAULTS, format!("DOCKER_OPTS={flag}"))?;
        follow_doctor("docker", &format!("reads {file}"))?;
        assert_has(&fs::read_to_string(file)?, PROGRAM);
        assert!(!fs::read_to_string(CONFIG)?.contains("gpushim"));
        validate(flag)?;
        ctl("uninstall")?;
        assert_eq!(fs::read_to_string(file)?, "{}\n");
        validate(flag)
    });
}

#[test]
fn a_rootless_daemon_has_the_flags_of_the_users_unit() {
    on_host(Plain, || {
        let user = User::add()?;
        let unit = user.home.join(".config/systemd/user/docker.service");
        let words = "dockerd-rootless.sh --default-runtime=crun --config-file=%h/docker.json";
        write(&unit, format!("[Service]\nExecStart={words}\n"))?;
        let refusal = user.command("gpushimctl install docker --default").fail()?;
        assert_has(
            &refusal,
            &format!("from {} and run `systemctl --user daemon-reload`", unit.display()),
        );
        user.command("gpushimctl install docker").succeed()?;
        assert_has(&fs::read_to_string(user.home.join("docker.json"))?, PROGRAM);
        Ok(())
    });
}

#[test]
fn every_file_that_dockerd_accepts_is_still_accepted() {
    on_host(Plain, || {
        add_docker()?;
        for text in
            ["", " \n", "\u{feff}{\r\n}\r\n", r#"{"runtimes": null, "default-runtime": ""}"#]
        {
            write(CONFIG, text)?;
            validate("")?;
            ctl("install docker --default")?;
            validate("")?;
            assert_has(&fs::read_to_string(CONFIG)?, PROGRAM);
            ctl("uninstall")?;
            assert_eq!(fs::read_to_string(CONFIG)?, text);
        }
        write(CONFIG, r#"{"runtimes": {}, "runtimes": {"a": {"path": "/a"}}}"#)?;
        assert_advised("install docker", "merge the two")?;
        write(CONFIG, b"\xff\xfe{\0}\0")?;
        assert_advised("install docker", "save it as UTF-8")?;
        link("/etc/site/docker.json", CONFIG)?;
        assert_advised("install docker", "create that file, or remove the link")?;
        write("/etc/site/docker.json", r#"{"runtimes": {"a": {"path": "/a"}}}"#)?;
        ctl("install docker")?;
        validate("")
    });
}
