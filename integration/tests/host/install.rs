//! `install`, `uninstall` and the packages.

use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::podman::{self, podman};

use crate::support::*;

/// Checks the manual's `run` and `exec` commands through `engine`.
fn assert_runs_and_execs(
    engine: &dyn Fn(&str) -> std::process::Command,
    options: &str,
) -> Result<()> {
    let annotations = "--annotation gpushim/gpus=3 --annotation gpushim/peers=nvlink";
    engine(&format!(
        "run --detach --name job --runtime gpushim {options} {annotations} {IMAGE} sleep 600"
    ))
    .succeed()?;
    assert_has(&engine("exec job nvidia-smi").succeed()?, "GPU 1: NVIDIA A40");
    let report: Report = engine("exec job probe").succeed()?.parse()?;
    assert_eq!((report.gpu_minors(), report.cuda), (vec![2, 3], uuids(Pairs4, &[3])));
    engine("kill job").succeed()?;
    engine("wait job").succeed().map(drop)
}

/// Lists every file that an installer could touch, with its content.
fn snapshot() -> Result<String> {
    let dirs = "/etc/docker /etc/containers /etc/containerd /etc/crio /etc/enroot /etc/slurm /usr/local/bin /var/lib/gpushim /var/lib/rancher";
    command("sh -c").arg(format!("find {dirs} -printf '%p %m %l\\n' -type f -size -99 -exec cat {{}} ';' 2>/dev/null; true")).succeed()
}

#[test]
fn docker_and_podman_run_a_gpu_container_after_one_command() {
    on_host(Pairs4, || {
        let image = image::small()?;
        docker::configure()?;
        podman::install(&image, None)?;
        let before = snapshot()?;
        let output = run("gpushimctl install")?;
        assert!(
            output.contains("systemctl restart docker") && output.contains("podman: changed"),
            "{output}"
        );
        docker::start_as_configured(&image)?;
        assert_runs_and_execs(&docker, "")?;
        assert_runs_and_execs(&|words| podman(None, words), "")?;
        run("gpushimctl uninstall")?;
        assert_eq!(snapshot()?, before);
        Ok(())
    });
}

#[test]
fn rootless_docker_and_podman_do_too() {
    on_host(Pairs4, || {
        let (image, user) = (image::small()?, User::add()?);
        podman::install(&image, Some(&user))?;
        // The state that root's container leaves must not get in a user's way.
        asking("gpus=0")?.run()?;
        for engine in ["docker", "podman"] {
            user.command(&format!("gpushimctl install {engine}")).succeed()?;
        }
        docker::start_rootless(&image, &user)?;
        assert_runs_and_execs(&|words| docker::rootless(&user, words), "--network none")?;
        assert_runs_and_execs(&|words| podman(Some(&user), words), "")?;
        user.command("gpushimctl uninstall").succeed()?;
        assert!(
            !user.home.join(".config/docker/daemon.json").exists()
                && !user.home.join(".config/containers/containers.conf.d").exists()
        );
        Ok(())
    });
}

const CONTAINERD_3: &str = "version = 3 # ours\r\n\r\n[plugins.'io.containerd.cri.v1.runtime'.containerd]\r\n  default_runtime_name = 'nvidia'  # why\r\n  [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia]\r\n    runtime_type = 'io.containerd.runc.v2'\r\n    pod_annotations = ['*', 'site/*']\r\n    options = { BinaryName = '/usr/bin/nvidia-container-runtime', SystemdCgroup = true }\r\n";
const K3S: &str = "/var/lib/rancher/k3s/agent/etc/containerd";

#[test]
fn each_installer_keeps_the_rest_repeats_and_is_undone_to_the_byte() {
    on_host(Plain, || {
        write(
            "/etc/docker/daemon.json",
            "{\n\t\"features\": {\"cdi\": true},\n\t\"default-runtime\": \"nvidia\",\n\t\"runtimes\": {\"nvidia\": {\"path\": \"nvidia-container-runtime\"}}\n}",
        )?;
        write("/etc/containerd/config.toml", CONTAINERD_3)?;
        write(format!("{K3S}/config.toml"), CONTAINERD_3)?;
        write(
            "/etc/crio/crio.conf.d/10-crio.conf",
            "[crio.runtime.runtimes.crun]\nmonitor_path = '/usr/libexec/crio/conmon'\n",
        )?;
        write(
            "/etc/slurm/oci.conf",
            "# ours\nIgnoreFileConfigJson=false\nruntimerun = \"crun run\"",
        )?;
        write_program("/etc/enroot/hooks.d/98-nvidia.sh", "#!/bin/sh\n")?;
        let before = snapshot()?;
        for (words, file, parts) in [
            (
                "docker --name nvidia",
                "/etc/docker/daemon.json",
                &["\t\"features\": {\"cdi\": true},", "{\"path\": \"/usr/local/bin/gpushim\"}"][..],
            ),
            (
                "containerd --default",
                "/etc/containerd/config.toml",
                &[
                    "= \"gpushim\"  # why\r\n",
                    "\nSystemdCgroup = true\r\n",
                    "pod_annotations = [\"gpushim/*\"]",
                ],
            ),
            (
                "containerd --name nvidia",
                "/etc/containerd/config.toml",
                &[
                    "= 'nvidia'  # why",
                    "    pod_annotations = [\"site/*\", \"gpushim/*\"]",
                    "gpushim\", SystemdCgroup = true }",
                ],
            ),
            (
                "k3s",
                &format!("{K3S}/config-v3.toml.tmpl"),
                &[
                    "{{ template \"base\" . }}\n",
                    "v1.runtime\".containerd.runtimes.gpushim.options]",
                    "SystemdCgroup = true",
                ],
            ),
            (
                "crio --default",
                "/etc/crio/crio.conf.d/99-gpushim.conf",
                &["default_runtime = \"gpushim\"", "monitor_path = \"/usr/libexec/crio/conmon\""],
            ),
            (
                "podman --default",
                "/etc/containers/containers.conf.d/50-gpushim.conf",
                &["runtime = \"gpushim\""],
            ),
            (
                "slurm",
                "/etc/slurm/oci.conf",
                &[
                    "IgnoreFileConfigJson=false\n#gpushim# runtimerun",
                    "RunTimeRun=\"/usr/local/bin/gpushim ",
                ],
            ),
            (
                "enroot --config /etc/enroot",
                "/etc/enroot/hooks.d/98-gpushim.sh",
                &["exec /usr/local/bin/gpushim "],
            ),
        ] {
            let earlier = snapshot()?;
            assert_has(
                &run(&format!("gpushimctl install {words} --dry-run"))?,
                &format!("+++ {file}"),
            );
            assert_eq!(snapshot()?, earlier, "{words}");
            run(&format!("gpushimctl install {words}"))?;
            let text = fs::read_to_string(file)?;
            parts.iter().for_each(|part| assert_has(&text, part));
            assert_has(&run(&format!("gpushimctl install {words}"))?, "nothing to change");
        }
        assert_has(&snapshot()?, "98-nvidia.sh 644");
        run("gpushimctl uninstall")?;
        assert_eq!(snapshot()?, before);
        Ok(())
    });
}

#[test]
fn uninstall_keeps_what_others_have_changed_since() {
    on_host(Plain, || {
        write("/run/managed/daemon.json", "{ \"default-runtime\": \"crun\" }")?;
        link("/run/managed/daemon.json", docker::CONFIG)?;
        run("gpushimctl install docker --default")?;
        let mut settings: Value = serde_json::from_slice(&fs::read(docker::CONFIG)?)?;
        settings["debug"] = true.into();
        fs::write(docker::CONFIG, settings.to_string())?;
        run("gpushimctl uninstall docker")?;
        let left: Value = serde_json::from_slice(&fs::read("/run/managed/daemon.json")?)?;
        assert_eq!(
            (left, Path::new(docker::CONFIG).is_symlink()),
            (json!({ "debug": true, "default-runtime": "crun" }), true)
        );
        Ok(())
    });
}

#[test]
fn an_engine_still_starts_after_an_uninstall_that_follows_other_edits() {
    on_host(Plain, || {
        let after_editing = |engine: &str, file: &str, edit: &dyn Fn(String) -> String| {
            run(&format!("gpushimctl install {engine}"))?;
            write(file, edit(fs::read_to_string(file)?))?;
            let faults = String::from_utf8(command("gpushimctl doctor").output()?.stdout)?
                .matches("FAULT")
                .count();
            run(&format!("gpushimctl uninstall {engine}"))?;
            let text = fs::read_to_string(file)?;
            assert!(!text.contains("gpushim"), "{text}");
            anyhow::Ok((text, faults))
        };
        let by_hand = |text: String| {
            text.replacen('{', "{\"default-runtime\": \"gpushim\",", 1)
                .replace("\"path\"", "\"runtimeArgs\": [], \"path\"")
        };
        assert_eq!(after_editing("docker", docker::CONFIG, &by_hand)?.1, 0);

        let systemd = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n";
        let (text, faults) =
            after_editing("containerd", "/etc/containerd/config.toml", &|text| text + systemd)?;
        assert!(
            faults == 1
                && ["version = 2", "runtime_type", "SystemdCgroup = true"]
                    .iter()
                    .all(|part| text.contains(part)),
            "{text}"
        );

        write("/etc/slurm/oci.conf", "RunTimeRun=crun\n")?;
        assert_eq!(
            after_editing("slurm", "/etc/slurm/oci.conf", &|text| text + "A=b\n")?,
            ("RunTimeRun=crun\nA=b\n".into(), 0)
        );
        Ok(())
    });
}

#[test]
fn another_file_that_is_in_the_way_is_named() {
    on_host(Plain, || {
        let (main, import) = ("/etc/containerd/config.toml", "/etc/containerd/conf.d/a.toml");
        let section = "[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'own'\n";
        write(main, format!("version = 2\nimports = ['conf.d/*.toml']\n{section}"))?;
        let refusal = |words: &str| command(&format!("gpushimctl install {words}")).fail();
        assert_has(
            &refusal(&format!("containerd --config {import}"))?,
            "would lose its CRI settings",
        );
        write(import, "[plugins")?;
        assert_has(&refusal("containerd")?, "a.toml: it is not valid TOML");
        write("/etc/crio/crio.conf", "[crio")?;
        assert_has(&refusal("crio")?, "/etc/crio/crio.conf: it is not valid TOML");
        Ok(())
    });
}

#[test]
fn a_broken_engine_configuration_is_reported_and_left_alone() {
    on_host(Plain, || {
        for (engine, text, cause) in [
            ("docker", "{\"runtimes\": {},}", "not valid JSON"),
            ("docker", "{\"runtimes\": []}", "runtimes is not an object"),
            ("containerd", "version = 2\n[plugins", "not valid TOML: line 2"),
            ("containerd", "version = 2\nplugins = 1", "plugins is not a table"),
            ("containerd", "[plugins.cri]", "containerd config dump"),
            (
                "containerd",
                "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']",
                "disables the CRI plugin",
            ),
        ] {
            write("/etc/docker/own", text)?;
            let before = snapshot()?;
            assert_has(
                &command(&format!("gpushimctl install {engine} --config /etc/docker/own"))
                    .fail()?,
                cause,
            );
            assert_eq!(snapshot()?, before);
        }
        Ok(())
    });
}

#[test]
fn the_deb_starts_a_gpu_container_and_its_removal_leaves_docker_able_to_start() {
    on_host(Pairs4, || {
        host::remove_product()?;
        let (out, image) = (scratch_dir("packages")?, image::small()?);
        let programs = product("gpushim")?.with_file_name("");
        let packages = command(&format!("{PACKAGING}/build.sh"))
            .arg(programs)
            .arg(&out)
            .env("TMPDIR", SCRATCH)
            .succeed()?;
        let package = |suffix| packages.lines().find(|path| path.ends_with(suffix)).context(suffix);
        assert_has(
            &run(&format!("rpm --dbpath {SCRATCH}/rpm -qlp {}", package(".rpm")?))?,
            "/usr/share/man/man1/gpushimctl-doctor.1.gz",
        );
        run(&format!("dpkg --no-triggers --install {}", package(".deb")?))?;
        docker::configure()?;
        let before = fs::read(docker::CONFIG)?;
        run("gpushimctl install docker --default")?;
        let mut daemon = docker::start_as_configured(&image)?;
        let report: Report =
            docker(&format!("run --rm --gpus device=1 {IMAGE} probe")).succeed()?.parse()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[1]));

        run("dpkg --no-triggers --purge gpushim")?;
        assert_eq!((fs::read(docker::CONFIG)?, on_path("gpushim")), (before, None));
        assert!(!Path::new("/var/lib/gpushim").exists());
        run(&format!("kill {}", daemon.id()))?;
        daemon.wait()?;
        docker::start_as_configured(&image)?;
        docker(&format!("run --rm {IMAGE} true")).succeed().map(drop)
    });
}

#[test]
fn a_containerd_drop_in_takes_its_importers_version_and_settings() {
    on_host(Plain, || {
        let (main, own) = ("/etc/containerd/config.toml", "/etc/containerd/conf.d/gpushim.toml");
        write(main, format!("imports = ['conf.d/*.toml']\n{CONTAINERD_3}"))?;
        let install = format!("gpushimctl install containerd --config {own}");
        write(own, "version = 2\n")?;
        assert_has(&command(&install).fail()?, "another version");
        write(
            own,
            "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia]\nsnapshotter = 'x'\n",
        )?;
        run(&install)?;
        assert_has(&fs::read_to_string(own)?, "SystemdCgroup = true");
        run("gpushimctl uninstall")?;
        fs::remove_file(own)?;
        run(&install)?;
        assert_has(&fs::read_to_string(own)?, "version = 3\n");
        Ok(())
    });
}

#[test]
fn a_broken_receipt_keeps_no_other_engine_from_being_set_up_or_undone() {
    on_host(Plain, || {
        write("/var/lib/gpushim/crio-0.json", "{torn")?;
        run("gpushimctl install slurm")?;
        assert_has(&command("gpushimctl install slurm --name other").fail()?, "--name");
        assert_has(&command("gpushimctl uninstall").fail()?, "crio-0.json");
        assert!(!Path::new("/etc/slurm/oci.conf").exists());
        Ok(())
    });
}

#[test]
fn the_stored_driver_goes_with_the_last_install_unless_a_container_uses_it() {
    on_host(Pairs4, || {
        let is_stored = || names("/var/lib/gpushim/drivers") == [driver::VERSION];
        run("gpushimctl install docker")?;
        run("gpushimctl install slurm")?;
        asking("gpus=0")?.run()?;
        for words in ["uninstall docker", "uninstall --dry-run", "uninstall crio"] {
            run(&format!("gpushimctl {words}"))?;
            assert!(is_stored(), "{words}");
        }
        run("gpushimctl uninstall slurm")?;
        assert!(!Path::new("/var/lib/gpushim").exists());

        let bundle = asking("gpus=0")?;
        bundle.script("sleep 600")?.start("gpushim")?;
        run("gpushimctl uninstall")?;
        assert!(is_stored());
        run(&format!("gpushim delete --force {}", bundle.id))?;
        run("gpushimctl uninstall")?;
        assert!(!Path::new("/var/lib/gpushim").exists());
        Ok(())
    });
}
