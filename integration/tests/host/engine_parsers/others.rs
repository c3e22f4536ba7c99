//! Podman and Slurm with the real programs, and CRI-O and k3s, which have no package, by their files.

use gpushim_integration::podman::{self, podman};
use gpushim_integration::slurm::{self, srun};

use super::steps::*;
use crate::support::*;

#[test]
fn podman_gets_its_default_beside_later_files_and_starts_after_an_uninstall() {
    on_host(Plain, || {
        podman::install(&image::small()?, None)?;
        let default = || podman(None, "info --format {{.Host.OCIRuntime.Path}}").succeed();
        let (site, usual) = ("/etc/containers/containers.conf.d/90-site.conf", default()?);
        write(site, "[engine]\nruntime = 'runc'\n")?;
        let before = engine_files()?;
        ctl("install podman --default")?;
        assert_eq!(default()?.trim(), PROGRAM);
        ctl("uninstall")?;
        assert_eq!(engine_files()?, before);

        // A default that the user chose survives another install, but not an uninstall.
        ctl("install podman")?;
        replace_in(site, "runc", "gpushim")?;
        assert_has(&ctl("install podman")?, "nothing to change");
        assert_eq!(default()?.trim(), PROGRAM);
        ctl("uninstall")?;
        assert_eq!(default()?, usual);
        Ok(())
    });
}

#[test]
fn podman_is_set_up_in_the_only_file_that_it_reads() {
    on_host(Plain, || {
        podman::install(&image::small()?, None)?;
        let file = "/etc/containers/containers.conf";
        let before = engine_files()?;
        let install = || command("gpushimctl install podman --default");
        assert_has(&install().env("CONTAINERS_CONF", "/dev/null").fail()?, "/dev/null");
        install().env("CONTAINERS_CONF", file).succeed()?;
        let mut info = podman(None, "info --format {{.Host.OCIRuntime.Path}}");
        assert_eq!(info.env("CONTAINERS_CONF", file).succeed()?.trim(), PROGRAM);
        ctl("uninstall")?;
        assert_eq!(engine_files()?, before);
        Ok(())
    });
}

#[test]
fn the_setting_that_an_install_suggests_selects_crios_own_runtime() {
    on_host(Plain, || {
        let crun = "/usr/libexec/crio/crun";
        write_program(crun, "#!/bin/sh\necho packaged\n")?;
        let entry = format!("[crio.runtime.runtimes.crun]\nruntime_path = '{crun}'\n");
        write("/etc/crio/crio.conf.d/10-crio.conf", entry)?;
        let setting = format!("runtimes = [{crun:?}]");
        assert_has(&ctl("install crio")?, &setting);
        configure(&setting)?;
        assert_eq!(run("gpushim list")?.trim(), "packaged");
        Ok(())
    });
}

#[test]
fn crio_gets_its_default_beside_nvidias_file_and_its_flags() {
    on_host(Plain, || {
        let (own, nvidia) = ("/etc/site/crio/99-gpushim.conf", "/etc/site/crio/99-nvidia.toml");
        let runtime_table =
            |path| anyhow::Ok(parse_toml(&fs::read_to_string(path)?)?["crio"]["runtime"].take());
        add_unit("crio", "/usr/bin/crio \\\n  $CRIO_CONFIG_OPTIONS")?;
        let variables = "CRIO_CONFIG_OPTIONS='-d /etc/site/crio --runtimes gpushim:/x:/run/x'\n\
                         CONTAINER_DEFAULT_RUNTIME=crun\n";
        write("/etc/default/crio", variables)?;
        write(
            nvidia,
            "[crio.runtime]\ndefault_runtime = 'nvidia'\n\
             [crio.runtime.runtimes.nvidia]\nruntime_path = '/n'\nmonitor_path = '/conmon'\n",
        )?;
        let (install, before) = ("install crio --default", engine_files()?);
        assert_advised(install, "remove CONTAINER_DEFAULT_RUNTIME from /etc/default/crio")?;
        replace_in("/etc/default/crio", "CONTAINER_DEFAULT_RUNTIME=crun", "")?;
        assert_advised(install, "remove --runtimes from /etc/default/crio")?;
        replace_in("/etc/default/crio", "--runtimes gpushim:/x:/run/x", "")?;
        ctl(install)?;
        for path in [own, nvidia] {
            let table = runtime_table(path)?;
            assert_eq!(table["default_runtime"], "gpushim");
            assert_eq!(table["runtimes"]["gpushim"]["monitor_path"], "/conmon");
        }
        ctl("uninstall")?;
        assert_eq!(engine_files()?, before);

        ctl("install crio")?;
        replace_in(nvidia, "= 'nvidia'", "= 'gpushim'")?;
        ctl("uninstall")?;
        assert_eq!(runtime_table(nvidia)?["default_runtime"], Value::Null);
        Ok(())
    });
}

const K3S_RUNTIMES: &str = "plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes";

/// Stands in for a start of k3s, and returns the runtimes that the real containerd then has.
fn start_k3s(dir: &str, discovered: &str) -> Result<Value> {
    let base = format!(
        "version = 3\nimports = ['{dir}/config-v3.toml.d/*.toml']\n\
         [{K3S_RUNTIMES}.runc]\nruntime_type = 'io.containerd.runc.v2'\n{discovered}"
    );
    let template = fs::read_to_string(format!("{dir}/config-v3.toml.tmpl")).unwrap_or_default();
    let lines = template.lines().filter(|line| !line.starts_with("{{"));
    write(format!("{dir}/config.toml"), lines.fold(base, |text, line| text + line + "\n"))?;
    let mut dump = command(&host::tool("containerd2")?.join("containerd").display().to_string());
    let dump =
        parse_toml(&dump.args(["-c", &format!("{dir}/config.toml"), "config", "dump"]).succeed()?)?;
    Ok(dump["plugins"]["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"].clone())
}

#[test]
fn k3s_is_found_in_its_data_directory() {
    on_host(Plain, || {
        add_unit(
            "k3s-agent",
            "/usr/local/bin/k3s \\\n  agent \\\n\t'--node-name' \\\n\t'a' $FLAGS",
        )?;
        for (path, text, top) in [
            ("/etc/default/k3s-agent", "K3S_DATA_DIR=/etc/site/a", "/etc/site/a"),
            (
                "/etc/rancher/k3s/config.yaml",
                "debug: true\ndata-dir: \"/etc/site/b\"",
                "/etc/site/b",
            ),
            ("/etc/rancher/k3s/config.yaml.d/1.yaml", "data-dir: /etc/site/c # why", "/etc/site/c"),
            ("/etc/default/k3s-agent", "FLAGS=--data-dir /etc/site/d", "/etc/site/d"),
        ] {
            write(path, text)?;
            let dir = format!("{top}/agent/etc/containerd");
            assert_advised("install k3s", "start k3s once")?;
            start_k3s(&dir, "")?;
            assert_has(&ctl("install k3s")?, "Now run: systemctl restart k3s-agent\n");
            assert_eq!(start_k3s(&dir, "")?["gpushim"]["options"]["BinaryName"], PROGRAM);
            ctl("uninstall")?;
        }
        Ok(())
    });
}

#[test]
fn each_refusal_for_k3s_leads_to_an_install() {
    on_host(Plain, || {
        let dir = "/var/lib/rancher/k3s/agent/etc/containerd";
        let template = format!("{dir}/config-v3.toml.tmpl");
        let drop_in = format!("{dir}/config-v3.toml.d/a.toml");
        let nvidia = format!("[{K3S_RUNTIMES}.'nvidia']\noptions.BinaryName = '/usr/bin/n'\n");
        let install = "install k3s --name nvidia";
        start_k3s(dir, &nvidia)?;
        assert_advised("install k3s --default", "leave it out")?;
        assert_advised(install, "remove /usr/bin/n and restart k3s")?;
        ctl("install k3s --name other --dry-run")?;
        let section = K3S_RUNTIMES.trim_end_matches(".runtimes");
        start_k3s(dir, &format!("[{section}]\ndefault_runtime_name = 'nvidia'\n{nvidia}"))?;
        assert_advised(install, "remove k3s's default-runtime setting and /usr/bin/n and restart")?;
        start_k3s(dir, &nvidia.replace("nvidia", "site"))?;
        assert_advised("install k3s --name site", "restart k3s if you have removed it")?;
        start_k3s(dir, "")?;
        ctl("install k3s --name site --dry-run")?;
        for path in [&template, &drop_in] {
            write(path, &nvidia)?;
            assert_advised(install, "remove it from there")?;
            fs::remove_file(path)?;
        }
        write(&drop_in, format!("[{K3S_RUNTIMES}.runc.options]\nSystemdCgroup = true\n"))?;
        ctl(install)?;
        let options = &start_k3s(dir, "")?["nvidia"]["options"];
        assert_eq!(
            (&options["BinaryName"], &options["SystemdCgroup"]),
            (&json!(PROGRAM), &json!(true))
        );

        // The generated file names a program that has since moved, and the receipt is lost.
        run("rm -r /var/lib/gpushim")?;
        replace_in(&format!("{dir}/config.toml"), PROGRAM, "/opt/gpushim")?;
        assert_has(&ctl(install)?, "nothing to change");

        fs::remove_file(&template)?;
        ctl("install k3s")?;
        let default = "default_runtime_name = 'gpushim'\n";
        write(&template, fs::read_to_string(&template)? + default)?;
        assert_advised("uninstall", "remove its default_runtime_name first")?;
        replace_in(&template, default, "")?;
        ctl("uninstall")?;
        assert_eq!(start_k3s(dir, "")?["gpushim"], Value::Null);
        Ok(())
    });
}

#[test]
fn slurm_is_set_up_beside_the_file_that_its_unit_names() {
    on_host(Plain, || {
        add_unit("slurmd", "/usr/sbin/slurmd --systemd $SLURMD_OPTIONS")?;
        write("/etc/default/slurmd", "SLURMD_OPTIONS=\"-f /etc/site/slurm.conf\"")?;
        ctl("install slurm")?;
        assert_has(&fs::read_to_string("/etc/site/oci.conf")?, PROGRAM);
        write("/etc/default/slurmd", "SLURMD_OPTIONS=\"--conf-server head\"")?;
        assert_has(&ctl("install slurm")?, "--conf-server=head, and takes its oci.conf from there");
        Ok(())
    });
}

#[test]
fn slurm_runs_the_jobs_command_where_it_was_set_up_for_singularity() {
    on_host(Pairs4, || {
        let user = User::add()?;
        let files = [
            ("/etc/slurm/oci.conf", "IgnoreFileConfigJson=true\nInclude site.conf\n"),
            ("/etc/slurm/site.conf", "RunTimeCreate=\"singularity oci create %n\"\n"),
        ];
        files.iter().try_for_each(|(path, text)| write(path, text))?;
        ctl("install slurm")?;
        let bundle = users_bundle(&user, json!({}))?;
        slurm::start(&Pairs4.machine(), false)?;
        let words = format!("--gpus=1 --error none --container {bundle} /usr/bin/probe");
        let report: Report = srun(&user, &words).succeed()?.parse()?;
        assert_eq!(report.gpu_minors().len(), 1);
        ctl("uninstall")?;
        for (path, text) in files {
            assert_eq!(fs::read_to_string(path)?, text);
        }
        Ok(())
    });
}

#[test]
fn an_engine_that_is_refused_does_not_keep_a_named_one_from_its_install() {
    on_host(Plain, || {
        write_program("/usr/local/bin/kubelet", "#!/bin/sh\n")?;
        write("/etc/containerd/config.toml", "disabled_plugins = ['cri']\n")?;
        assert_advised("install", "To set up an engine other than containerd, name that engine")?;
        assert_has(&ctl("install docker")?, "docker: changed");
        Ok(())
    });
}

#[test]
fn the_advice_for_the_programs_and_the_options_leads_to_an_install() {
    on_host(Plain, || {
        assert_advised("install docker --name a.b", "use letters, digits, - and _")?;
        assert_advised("install enroot --name a", "leave it out")?;

        let install = || {
            let mut install = std::process::Command::new("/opt/a b/gpushimctl");
            install.args(["install", "enroot"]).fail()
        };
        copy_program(product("gpushimctl")?, "/opt/a b/gpushimctl")?;
        assert_has(&install()?, "keep it beside gpushimctl");
        copy_program(PROGRAM, "/opt/a b/gpushim")?;
        assert_has(&install()?, "install gpushim under a plain path");
        command("chmod 777").arg("/opt/a b").succeed()?;
        assert_has(&install()?, "copy both programs to /usr/local/bin");
        assert_has(&ctl("install enroot")?, "enroot: changed");
        Ok(())
    });
}

#[test]
fn the_advice_for_receipts_and_privileges_leads_to_an_install() {
    on_host(Plain, || {
        let user = User::add()?;
        assert_has(&user.command("gpushimctl install crio").fail()?, "try sudo");
        assert!(!user.home.join(".local/state/gpushim").exists());
        follow_doctor("docker", "is not set up")?;
        for name in names("/var/lib/gpushim") {
            write(Path::new("/var/lib/gpushim").join(name), "{torn")?;
        }
        assert_advised("install docker", "remove it to go on without it")?;
        follow_doctor("docker", "cannot read the receipt")?;
        assert_has(&ctl("uninstall")?, "has an entry for gpushim that this install did not write");
        Ok(())
    });
}
