//! containerd 1.7 and 2, with `containerd config dump`.

use gpushim_integration::containerd::{self, CONFIG, ctr};

use super::steps::*;
use crate::support::*;

const V2: &str = "plugins.'io.containerd.grpc.v1.cri'";
const V3: &str = "plugins.'io.containerd.cri.v1.runtime'";
const IMPORTS: &str = "imports = ['conf.d/*.toml']\n";
const NVIDIA_FILE: &str = "/etc/containerd/conf.d/99-nvidia.toml";
const NVIDIA_PROGRAM: &str = "/usr/bin/nvidia-container-runtime";

/// Runs `test` with containerd 1.7, and then with containerd 2.
fn with_each_release(test: impl Fn(u32) -> Result<()>) -> Result<()> {
    test(1).context("containerd 1.7")?;
    run("rm -rf /etc/containerd /etc/site /etc/default/containerd /var/lib/gpushim")?;
    link(host::tool("containerd2")?.join("containerd"), "/usr/local/bin/containerd")?;
    test(2).context("containerd 2")
}

/// The CRI plugin's settings, as containerd reads them from `main`.
fn cri_of(main: &str) -> Result<Value> {
    let dump = parse_toml(&run(&format!("containerd --config {main} config dump"))?)?;
    let plugins = &dump["plugins"];
    let plugin = plugins.get("io.containerd.cri.v1.runtime");
    Ok(plugin.unwrap_or(&plugins["io.containerd.grpc.v1.cri"]).clone())
}

/// The entry of the default runtime, without which the CRI plugin does not start.
fn default_entry(cri: &Value) -> Result<&Value> {
    let name = cri["containerd"]["default_runtime_name"].as_str().context("no default")?;
    cri["containerd"]["runtimes"].get(name).with_context(|| format!("{name} is missing"))
}

fn default_program() -> Result<Value> {
    Ok(default_entry(&cri_of(CONFIG)?)?["options"]["BinaryName"].clone())
}

fn runtime(plugin: &str, name: &str, options: &str) -> String {
    let table = format!("{plugin}.containerd.runtimes.{name}");
    format!("[{table}]\nruntime_type = 'io.containerd.runc.v2'\n[{table}.options]\n{options}\n")
}

/// Does what `nvidia-ctk runtime configure` does: its drop-in is a copy of the main file's CRI
/// section with one more runtime, and the main file imports it.
fn add_nvidia(is_default: bool) -> Result<()> {
    let text = fs::read_to_string(CONFIG)?;
    let mut plugins = parse_toml(&text)?["plugins"].take();
    let section = &mut plugins["io.containerd.grpc.v1.cri"]["containerd"];
    section["runtimes"]["nvidia"] = section["runtimes"]["runc"].clone();
    section["runtimes"]["nvidia"]["options"]["BinaryName"] = NVIDIA_PROGRAM.into();
    if is_default {
        section["default_runtime_name"] = "nvidia".into();
    }
    let drop_in = json!({ "version": 2, "plugins": plugins });
    write(NVIDIA_FILE, toml_edit::ser::to_string_pretty(&drop_in)?)?;
    write(CONFIG, format!("{IMPORTS}{}", text.replace(IMPORTS, "")))
}

/// Installs as the default under `name`, and checks that nothing else changes for containerd, that
/// a second install changes nothing, and that `uninstall` restores every file.
fn assert_installs(name: &str, flags: &str) -> Result<()> {
    let (files, before) = (engine_files()?, cri_of(CONFIG)?);
    let install = format!("install containerd --default --name {name} {flags}");
    ctl(&install)?;
    let (installed, after) = (engine_files()?, cri_of(CONFIG)?);
    let (old, new) = (default_entry(&before)?, default_entry(&after)?);
    let uses_systemd = |entry: &Value| entry["options"]["SystemdCgroup"] == true;
    assert_eq!(
        (&new["options"]["BinaryName"], &new["pod_annotations"], uses_systemd(new)),
        (&json!(PROGRAM), &json!(["gpushim/*"]), uses_systemd(old)),
        "{installed}"
    );
    assert_eq!(rest(after, name), rest(before, name), "{installed}");
    assert_has(&ctl(&install)?, "nothing to change");
    ctl("uninstall")?;
    assert_eq!(engine_files()?, files);
    Ok(())
}

/// The settings other than the runtime `name` and the default, with each runtime cut to its gist.
fn rest(mut cri: Value, name: &str) -> (Value, Vec<String>) {
    cri["containerd"]["default_runtime_name"].take();
    let runtimes = cri["containerd"]["runtimes"].take();
    let others = runtimes.as_object().into_iter().flatten().filter(|(other, _)| *other != name);
    let gist = |(name, entry): (&String, &Value)| {
        let options = &entry["options"];
        let program = options["BinaryName"].as_str().unwrap_or_default();
        format!("{name} {program} {}", options["SystemdCgroup"] == true)
    };
    (cri, others.map(gist).collect())
}

#[test]
fn an_install_takes_effect_in_every_layout_and_changes_nothing_else() {
    on_host(Plain, || {
        with_each_release(|release| {
            let runc = |plugin| runtime(plugin, "runc", "SystemdCgroup = true");
            let nvidia = |plugin| {
                let options = format!("BinaryName = '{NVIDIA_PROGRAM}'\nSystemdCgroup = true");
                let entry = runtime(plugin, "nvidia", &options)
                    .replace("runtime_type", "pod_annotations = ['*']\nruntime_type");
                format!(
                    "[{plugin}.containerd]\ndefault_runtime_name = 'nvidia'\n{entry}{}",
                    runc(plugin)
                )
            };
            let mut mains = vec![("version = 2", String::new()), ("version = 2", runc(V2))];
            let mut drop_ins = vec![
                "oom_score = 0\n".to_owned(),
                format!("[{V2}]\nenable_cdi = true\n"),
                format!("version = 2\n{}", nvidia(V2)),
                "imports = ['../more/b.toml', '../config.toml']\n".to_owned(),
            ];
            if release == 2 {
                mains.push(("version = 3", runc(V3)));
                mains.push(("version = 3", String::new()));
                drop_ins.push(format!("version = 3\n{}", nvidia(V3)));
            }
            write("/etc/containerd/more/b.toml", runc(V2))?;
            let mut names = ["gpushim", "nvidia", "gpushim"].into_iter().cycle();
            for (version, settings) in &mains {
                for drop_in in &drop_ins {
                    write(CONFIG, format!("{version}\n{IMPORTS}{settings}"))?;
                    write("/etc/containerd/conf.d/a.toml", drop_in)?;
                    // containerd itself drops that drop-in's runtimes, and with them its default.
                    if *settings == runc(V3) && drop_in.starts_with("version = 2") {
                        continue;
                    }
                    assert_installs(names.next().unwrap_or_default(), "")
                        .with_context(|| format!("{version}\n{settings}\n{drop_in}"))?;
                }
            }
            Ok(())
        })
    });
}

#[test]
fn every_way_of_writing_a_table_stays_readable() {
    on_host(Plain, || {
        with_each_release(|_| {
            let runc = "runtime_type = 'io.containerd.runc.v2'";
            for text in [
                String::new(),
                "root = '/var/lib/site' # No version".into(),
                format!("version = 2\r\n[{V2}]\r\ncontainerd.runtimes.runc.{runc}\r\n"),
                format!("version = 2\n[{V2}.containerd]\nruntimes = {{ runc = {{ {runc} }} }}"),
                format!("version = 2\n[{V2}.containerd.runtimes]\nrunc = {{ {runc} }}"),
                run("containerd config default")?,
            ] {
                write(CONFIG, &text)?;
                assert_installs("gpushim", "").context(text)?;
            }
            Ok(())
        })
    });
}

#[test]
fn a_fragment_without_a_version_is_installed_into() {
    on_host(Plain, || {
        with_each_release(|_| {
            let fragment = "/etc/containerd/conf.d/site.toml";
            write(CONFIG, format!("version = 2\n{IMPORTS}"))?;
            write(fragment, runtime(V2, "runc", "SystemdCgroup = true"))?;
            assert_installs("gpushim", "")?;
            assert_installs("gpushim", &format!("--config {fragment}"))
        })
    });
}

#[test]
fn an_install_after_nvidias_works_and_outlasts_it() {
    on_host(Plain, || {
        with_each_release(|_| {
            containerd::configure()?;
            add_nvidia(true)?;
            assert_installs("gpushim", "")?;
            assert_installs("nvidia", "")?;
            ctl("install containerd --default")?;
            fs::remove_file(NVIDIA_FILE)?;
            assert_eq!(default_program()?, PROGRAM);
            assert_has(
                &String::from_utf8(command("gpushimctl doctor").output()?.stdout)?,
                "is set up",
            );
            ctl("uninstall")?;
            assert!(!Path::new(NVIDIA_FILE).exists());
            Ok(())
        })
    });
}

#[test]
fn uninstall_removes_the_copy_in_nvidias_later_file() {
    on_host(Plain, || {
        with_each_release(|release| {
            for name in ["gpushim", "runc"] {
                containerd::configure()?;
                ctl(&format!("install containerd --default --name {name}"))?;
                add_nvidia(false)?;
                assert_eq!(default_program()?, PROGRAM);
                ctl("uninstall")?;
                let cri = cri_of(CONFIG)?;
                assert_eq!(cri["containerd"]["default_runtime_name"], "runc");
                assert_eq!(default_entry(&cri)?["runtime_type"], "io.containerd.runc.v2");
                assert_eq!(
                    cri["containerd"]["runtimes"]["nvidia"]["options"]["BinaryName"],
                    NVIDIA_PROGRAM
                );
                assert!(!engine_files()?.contains(PROGRAM));
                fs::remove_file(NVIDIA_FILE)?;
            }
            if release == 1 {
                containerd::configure()?;
                ctl("install containerd --default")?;
                add_nvidia(false)?;
                ctl("uninstall")?;
                let mut daemon = containerd::start()?;
                assert_has(&ctr("plugins ls id==cri").succeed()?, " ok");
                daemon.kill().and_then(|()| daemon.wait())?;
            }
            Ok(())
        })
    });
}

#[test]
fn nvidias_copy_of_the_dump_is_installed_into_and_cleaned() {
    on_host(Plain, || {
        with_each_release(|_| {
            // Under containerd 2, this gives a drop-in of version 3 beside a main file of version 2.
            let copy_dump = || {
                let mut dump = parse_toml(&run("containerd config dump")?)?;
                let plugins = dump["plugins"].as_object_mut().context("no plugins")?;
                plugins.retain(|_, plugin| plugin["containerd"]["runtimes"].is_object());
                let drop_in = json!({ "version": dump["version"], "plugins": dump["plugins"] });
                write(NVIDIA_FILE, toml_edit::ser::to_string_pretty(&drop_in)?)
            };
            let runc = runtime(V2, "runc", "SystemdCgroup = true");
            write(CONFIG, format!("version = 2\n{IMPORTS}{runc}"))?;
            ctl("install containerd --default")?;
            copy_dump()?;
            assert_eq!(default_program()?, PROGRAM);
            ctl("uninstall")?;
            assert_eq!(cri_of(CONFIG)?["containerd"]["default_runtime_name"], "runc");
            assert!(!engine_files()?.contains("gpushim"));
            assert_installs("gpushim", "")
        })
    });
}

#[test]
fn uninstall_leaves_containerd_1_a_default_runtime_in_a_file_that_gpushims_had_hidden() {
    on_host(Plain, || {
        write(CONFIG, format!("version = 2\n{IMPORTS}"))?;
        ctl("install containerd --config /etc/containerd/conf.d/gpushim.toml")?;
        write(NVIDIA_FILE, format!("version = 2\n{}", runtime(V2, "nvidia", "")))?;
        default_entry(&cri_of(CONFIG)?)?;
        ctl("uninstall")?;
        assert_eq!(default_entry(&cri_of(CONFIG)?)?["runtime_type"], "io.containerd.runc.v2");
        Ok(())
    });
}

#[test]
fn containerd_2_starts_once_the_only_file_with_runtimes_is_removed() {
    on_host(Plain, || {
        link(host::tool("containerd2")?.join("containerd"), "/usr/local/bin/containerd")?;
        write(CONFIG, format!("version = 3\n{IMPORTS}"))?;
        write(NVIDIA_FILE, format!("version = 2\n{}", runtime(V2, "nvidia", "")))?;
        ctl("install containerd --default")?;
        assert_eq!(default_program()?, PROGRAM);
        fs::remove_file(NVIDIA_FILE)?;
        default_entry(&cri_of(CONFIG)?)?;
        follow_doctor("containerd", "gpushim")?;
        assert_eq!(default_program()?, PROGRAM);
        Ok(())
    });
}

#[test]
fn containerd_2_takes_runtimes_of_version_3_from_a_configuration_of_version_2() {
    on_host(Plain, || {
        link(host::tool("containerd2")?.join("containerd"), "/usr/local/bin/containerd")?;
        let runc = runtime(V3, "runc", "SystemdCgroup = true");
        write(CONFIG, format!("version = 2\n{runc}"))?;
        assert_installs("gpushim", "")?;
        write(CONFIG, format!("version = 2\n{IMPORTS}"))?;
        write("/etc/containerd/conf.d/site.toml", runc)?;
        assert_installs("gpushim", "")?;
        write(NVIDIA_FILE, format!("version = 3\n{}", runtime(V3, "nvidia", "")))?;
        ctl("install containerd --default")?;
        fs::remove_file(NVIDIA_FILE)?;
        assert_eq!(default_program()?, PROGRAM);
        Ok(())
    });
}

/// No Debian suite has a containerd after 2.1, so a script gives only the version.
#[test]
fn a_later_containerd_has_default_imports_and_converts_each_file() {
    on_host(Plain, || {
        fs::remove_file("/usr/local/bin/containerd")?;
        let site = runtime(V2, "runc", "SystemdCgroup = true");
        write("/etc/containerd/conf.d/site.toml", format!("version = 3\n{site}"))?;
        for (release, main, uses_systemd) in [
            ("v2.3.8", "version = 4\n".to_owned(), false),
            ("2.3.0+ds1", format!("version = 4\n{IMPORTS}"), true),
            ("v2.3.9", "version = 4\n".to_owned(), true),
            ("v2.4.4", "version = 4\nimports = []\n".to_owned(), false),
            ("v2.4.4", "version = 3\n".to_owned(), true),
        ] {
            let script = format!("#!/bin/sh\necho containerd package {release} revision\n");
            write_program("/usr/local/bin/containerd", script)?;
            write(CONFIG, &main)?;
            ctl("install containerd")?;
            let plugins = parse_toml(&fs::read_to_string(CONFIG)?)?["plugins"].take();
            let runtimes = &plugins["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"];
            let options = &runtimes["gpushim"]["options"];
            assert_eq!(
                (&options["BinaryName"], options["SystemdCgroup"] == true),
                (&json!(PROGRAM), uses_systemd),
                "{release} {main}"
            );
            ctl("uninstall")?;
        }
        Ok(())
    });
}

#[test]
fn a_file_that_nothing_imports_is_pointed_out() {
    on_host(Plain, || {
        let output = ctl("install containerd --default --config /etc/containerd/conf.d/a.toml")?;
        assert_has(
            &output,
            "does not load this file. To set that one up, install without --config",
        );
        ctl("install containerd --default")?;
        assert_eq!(default_program()?, PROGRAM);
        Ok(())
    });
}

#[test]
fn doctor_repairs_an_install_that_a_later_file_overrides() {
    on_host(Plain, || {
        with_each_release(|release| {
            containerd::configure()?;
            ctl("install containerd --default")?;
            add_nvidia(true)?;
            follow_doctor("containerd", "the default runtime is now nvidia")?;
            assert_eq!(default_program()?, PROGRAM);
            if release == 1 {
                write("/etc/containerd/conf.d/z.toml", format!("[{V2}]\nenable_cdi = true\n"))?;
                follow_doctor("containerd", "z.toml overrides")?;
                assert_eq!(default_program()?, PROGRAM);
            }
            ctl("uninstall")?;
            default_entry(&cri_of(CONFIG)?)?;
            assert!(!engine_files()?.contains("gpushim"));
            Ok(())
        })
    });
}

#[test]
fn the_file_that_the_unit_names_is_the_main_file() {
    on_host(Plain, || {
        with_each_release(|_| {
            let main = "/etc/site/containerd.toml";
            add_unit("containerd", "/usr/local/bin/containerd $FLAGS")?;
            for flag in ["--config ", "--config=", "-c "] {
                write("/etc/default/containerd", format!("FLAGS={flag}{main}"))?;
                ctl("install containerd --default")?;
                assert_eq!(default_entry(&cri_of(main)?)?["options"]["BinaryName"], PROGRAM);
                ctl("uninstall")?;
                assert_eq!((fs::read(main)?, Path::new(CONFIG).exists()), (Vec::new(), false));
            }
            Ok(())
        })
    });
}

#[test]
fn each_refusal_leads_to_an_install() {
    on_host(Plain, || {
        with_each_release(|release| {
            let install = "install containerd --default";
            // Docker's containerd.io package has the first line.
            write(CONFIG, "disabled_plugins = [\"cri\"]\n[plugins.cri]\nenable_selinux = true\n")?;
            assert_advised(install, "remove \"cri\" from its disabled_plugins")?;
            replace_in(CONFIG, "[\"cri\"]", "[]")?;
            assert_advised(
                install,
                "set `version = 2` at its top, and give each plugin the full name",
            )?;
            replace_in(CONFIG, "[plugins.cri]", "version = 2\n[plugins.cri]")?;
            assert_advised(install, "the plugin name \"cri\", which is of version 1")?;
            replace_in(CONFIG, "[plugins.cri]", &format!("[{V2}]"))?;
            assert_installs("gpushim", "")?;

            let drop_in = "/etc/containerd/conf.d/gpushim.toml";
            let into_drop_in = format!("{install} --config {drop_in}");
            assert_has(
                &ctl(&format!("{into_drop_in} --dry-run --json"))?,
                "does not load this file",
            );
            replace_in(CONFIG, "version = 2\n", &format!("version = 2\n{IMPORTS}"))?;
            if release == 1 {
                assert_advised(&into_drop_in, "leave out --config")?;
                let text = fs::read_to_string(CONFIG)?;
                for (key, line) in [
                    ("systemd_cgroup", "systemd_cgroup = true"),
                    ("no_pivot", "containerd.no_pivot = true"),
                    ("default_runtime", "containerd.default_runtime.runtime_type = 'a.b'"),
                ] {
                    write(CONFIG, format!("{text}{line}"))?;
                    assert_advised(install, &format!("{key}, with which"))?;
                    ctl("install containerd --dry-run")?;
                }
                write(CONFIG, text)?;
            } else {
                assert_installs("gpushim", &format!("--config {drop_in}"))?;
                write(CONFIG, format!("version = 3\n{IMPORTS}{}", runtime(V3, "runc", "")))?;
                write(drop_in, "version = 2\n")?;
                assert_advised(&into_drop_in, "leave out --config")?;
            }
            assert_installs("gpushim", "")?;

            write(CONFIG, "version = 2\nimports = ['own.toml']\n")?;
            assert_advised(install, "own.toml, which is missing; create it")?;
            ctl(&format!("{install} --config /etc/containerd/own.toml"))?;
            assert_eq!(default_program()?, PROGRAM);
            ctl("uninstall")?;
            assert_installs("gpushim", "")
        })
    });
}

#[test]
fn a_write_that_fails_leaves_every_file_as_it_was() {
    on_host(Plain, || {
        containerd::configure()?;
        add_nvidia(true)?;
        // A file that is a mount point cannot be replaced. NVIDIA's file is written before it.
        bind(CONFIG, CONFIG)?;
        assert_advised("install containerd --default", "cannot write /etc/containerd/config.toml")
    });
}
