//! What each engine's planner writes, and what it refuses.

use serde_json::{Value, json};

use super::host::{Host, K3S_GENERATED, PROGRAM, config_of, options};
use crate::install::content::Content;
use crate::install::engine::Engine::{Containerd, Crio, Docker, Enroot, K3s, Podman, Slurm};
use crate::install::plan::containerd::MAIN_FILE;
use crate::install::plan::{Options, Setup, docker};

const V2: &str = "plugins.'io.containerd.grpc.v1.cri'.containerd";
const V3: &str = "plugins.'io.containerd.cri.v1.runtime'.containerd";
const DROP_IN: &str = "/etc/containerd/conf.d/a.toml";

/// The runtimes in a containerd configuration that has only the CRI plugin's section.
fn cri_runtimes(document: &Value) -> &Value {
    let plugins = document["plugins"].as_object().unwrap();
    assert_eq!(plugins.len(), 1);
    &plugins.values().next().unwrap()["containerd"]["runtimes"]
}

#[test]
fn a_new_file_has_the_runtime_and_the_default() {
    let cri = json!({ "default_runtime_name": "gpushim", "runtimes": {
        "runc": { "runtime_type": "io.containerd.runc.v2" },
        "gpushim": {
            "runtime_type": "io.containerd.runc.v2",
            "pod_annotations": ["gpushim/*"],
            "container_annotations": ["cdi.k8s.io/*"],
            "options": { "BinaryName": PROGRAM },
        },
    }});
    let crio = json!({ "default_runtime": "gpushim", "runtimes": { "gpushim": {
        "runtime_path": PROGRAM, "runtime_type": "oci", "runtime_root": "/run/gpushim-crio",
    }}});
    let plugins = json!({ "io.containerd.grpc.v1.cri": { "containerd": cri } });
    let docker = json!({ "gpushim": { "path": PROGRAM } });
    let podman = json!({ "runtime": "gpushim", "runtimes": { "gpushim": [PROGRAM] } });
    for (engine, expected) in [
        (Docker, json!({ "default-runtime": "gpushim", "runtimes": docker })),
        (Podman, json!({ "engine": podman })),
        (Containerd, json!({ "version": 2, "plugins": plugins })),
        (Crio, json!({ "crio": { "runtime": crio } })),
    ] {
        let mut host = Host::default();
        host.install(engine, &Options { default: true, ..options(engine) }).unwrap();
        assert_eq!(host.document(engine), expected, "{engine}");
    }
}

#[test]
fn docker_gets_the_hook_link_only_from_root_and_only_if_there_is_no_hook() {
    use docker::Hook::{Binary, Missing, ScriptOrLink};
    for (is_root, hook, on_path, is_linked, has_toolkit_note) in [
        (true, Missing, None, true, false),
        (false, Missing, None, false, false),
        (true, ScriptOrLink, Some(docker::hook_path()), false, false),
        (true, Binary, Some(docker::hook_path()), false, true),
        (true, Missing, Some("/usr/bin/nvidia-container-runtime-hook".into()), false, true),
    ] {
        let facts = docker::Facts { is_root, hook, hook_on_path: on_path };
        let plan = docker::plan(&options(Docker), &Setup::default(), &facts).unwrap();
        assert_eq!(
            plan.changes.iter().any(|change| change.path() == docker::hook_path()),
            is_linked
        );
        assert_eq!(plan.notes.concat().contains("NVIDIA's toolkit"), has_toolkit_note);
    }
}

#[test]
fn a_docker_runtime_that_was_a_shim_becomes_a_path() {
    let text = r#"{"runtimes": {"gpushim": {"runtimeType": "x", "options": {"a": 1}}}}"#;
    let mut host = Host::with(&[(config_of(Docker), text)]);
    host.install(Docker, &options(Docker)).unwrap();
    assert_eq!(host.document(Docker)["runtimes"]["gpushim"], json!({ "path": PROGRAM }));
}

#[test]
fn containerd_copies_the_default_runtime_unless_that_uses_another_shim() {
    for (version, cri) in [(2, V2), (3, V3)] {
        for (shim, copied) in
            [("io.containerd.runc.v2", "default"), ("io.containerd.kata.v2", "runc")]
        {
            let text = format!(
                "version = {version}\n[{cri}]\ndefault_runtime_name = 'other'\n\
                 runtimes.other = {{ runtime_type = '{shim}', options.Root = 'default' }}\n\
                 runtimes.runc.options.Root = 'runc'\n"
            );
            let mut host = Host::with(&[(MAIN_FILE, &text)]);
            host.install(Containerd, &options(Containerd)).unwrap();
            assert_eq!(
                cri_runtimes(&host.document(Containerd))["gpushim"]["options"],
                json!({ "BinaryName": PROGRAM, "Root": copied }),
                "{text}"
            );
        }
    }
}

#[test]
fn a_pod_cannot_set_annotations_that_gpushim_trusts() {
    let patterns = "['*', 'cdi.*', 'cdi.k8s.io/x', 'io.kubernetes.cri.*', '?o.*', 'site/*']";
    let text = format!("version = 3\n[{V3}.runtimes.gpushim]\npod_annotations = {patterns}\n");
    let mut host = Host::with(&[(MAIN_FILE, &text)]);
    host.install(Containerd, &options(Containerd)).unwrap();
    assert_eq!(
        cri_runtimes(&host.document(Containerd))["gpushim"]["pod_annotations"],
        json!(["site/*", "gpushim/*"])
    );
}

#[test]
fn a_containerd_drop_in_takes_the_version_and_settings_of_its_importer() {
    let main = format!(
        "version = 3\nimports = ['conf.d/*.toml']\n\
         [{V3}.runtimes.runc.options]\nSystemdCgroup = true\n"
    );
    let mut host = Host::with(&[(MAIN_FILE, &main)]);
    host.install(Containerd, &Options { config: DROP_IN.as_ref(), ..options(Containerd) }).unwrap();
    let text = host.text(DROP_IN);
    assert!(text.starts_with("version = 3\n") && text.contains("SystemdCgroup = true"), "{text}");
    assert_eq!(host.text(MAIN_FILE), main);
}

#[test]
fn a_containerd_drop_in_that_cannot_hold_the_runtime_is_refused() {
    let imports = "imports = ['conf.d/*.toml']";
    let v2 = format!("version = 2\n{imports}\n[{V2}]\nsnapshotter = 'x'\n");
    let v3 = format!("version = 3\n{imports}\n");
    for (main, drop_in, config, reason) in [
        (&v2, "", DROP_IN, "would lose its CRI settings"),
        (&v3, "version = 2", DROP_IN, "another version"),
    ] {
        let mut host = Host::with(&[(MAIN_FILE, main), (DROP_IN, drop_in)]);
        let options = Options { config: config.as_ref(), ..options(Containerd) };
        let error = host.install(Containerd, &options).err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn k3s_extends_its_base_template_with_the_options_of_runc() {
    for (template, cri, plugin) in
        [("/k3s/config.toml.tmpl", V2, "grpc.v1.cri"), (config_of(K3s), V3, "cri.v1.runtime")]
    {
        let generated = format!("[{cri}.runtimes.runc.options]\nSystemdCgroup = true\n");
        let mut host = Host::with(&[(K3S_GENERATED, &generated)]);
        host.install(K3s, &Options { config: template.as_ref(), ..options(K3s) }).unwrap();
        let text = host.text(template);
        assert!(text.starts_with("{{ template \"base\" . }}\n"), "{text}");
        assert!(
            text.contains(&format!("{plugin}\".containerd.runtimes.gpushim.options]")),
            "{text}"
        );
        assert!(text.contains("SystemdCgroup = true"), "{text}");
    }
}

#[test]
fn k3s_refuses_a_name_that_it_defines_itself() {
    let generated = format!("[{V3}.runtimes.nvidia.options]\nBinaryName = '/usr/bin/other'\n");
    let mut host = Host::with(&[(K3S_GENERATED, &generated)]);
    let error = host.install(K3s, &Options { name: "nvidia", ..options(K3s) }).err().unwrap();
    assert!(error.to_string().contains("already defines a runtime named nvidia"), "{error}");
}

#[test]
fn crio_keeps_the_conmon_of_its_default_runtime() {
    let text = "[crio.runtime]\ndefault_runtime = 'runc'\n\
                runtimes.crun.monitor_path = '/a'\nruntimes.runc.monitor_path = '/b'\n";
    let mut host = Host::with(&[("/etc/crio/crio.conf", text)]);
    host.install(Crio, &options(Crio)).unwrap();
    assert_eq!(host.document(Crio)["crio"]["runtime"]["runtimes"]["gpushim"]["monitor_path"], "/b");
}

#[test]
fn enroot_gets_a_hook_and_its_stock_hooks_are_disabled() {
    let (nvidia, mellanox) =
        ("/etc/enroot/hooks.d/98-nvidia.sh", "/etc/enroot/hooks.d/99-mellanox.sh");
    let mut host = Host::default();
    host.write(nvidia, "stock", 0o755);
    host.0.insert(mellanox.into(), Content::Link("/usr/share/enroot/hook.sh".into()));
    host.install(Enroot, &options(Enroot)).unwrap();
    assert!(host.text("/etc/enroot/hooks.d/98-gpushim.sh").contains("exec /usr/bin/gpushim "));
    assert_eq!(host.get(nvidia), Some(&Content::File { text: "stock".into(), mode: 0o644 }));
    assert_eq!(host.get(mellanox), None);
}

#[test]
fn slurm_comments_out_the_commands_of_another_runtime() {
    let mut host = Host::with(&[(config_of(Slurm), "EnvExclude=x\n runtimeRUN = \"crun run\"")]);
    host.install(Slurm, &options(Slurm)).unwrap();
    let text = host.text(config_of(Slurm));
    assert!(text.starts_with("EnvExclude=x\n#gpushim#  runtimeRUN = \"crun run\"\n"), "{text}");
    assert!(text.contains("\nRunTimeRun=\"/usr/bin/gpushim --root=%m/runtime run "), "{text}");
}

#[test]
fn slurm_comments_out_every_line_of_a_continued_command() {
    let mut host = Host::with(&[(config_of(Slurm), "RunTimeRun=\"crun \\\n run\"\nA=b\n")]);
    host.install(Slurm, &options(Slurm)).unwrap();
    assert!(host.text(config_of(Slurm)).contains("\n#gpushim#  run\"\nA=b\n"));
}

#[test]
fn crio_is_not_modelled_on_a_virtual_machine_and_inherits_no_path() {
    let text = "[crio.runtime]\ndefault_runtime = 'kata'\n\
                runtimes.kata = { runtime_type = 'vm', runtime_config_path = '/k' }\n\
                runtimes.crun = { monitor_path = '/a', inherit_default_runtime = true }\n";
    let mut host = Host::with(&[("/etc/crio/crio.conf", text)]);
    host.install(Crio, &options(Crio)).unwrap();
    assert_eq!(
        host.document(Crio)["crio"]["runtime"]["runtimes"]["gpushim"],
        json!({
            "monitor_path": "/a", "runtime_path": PROGRAM, "runtime_type": "oci",
            "runtime_root": "/run/gpushim-crio",
        })
    );
}

#[test]
fn k3s_gives_way_to_a_runtime_that_it_may_find_later() {
    let mut host = Host::with(&[(K3S_GENERATED, "version = 3")]);
    host.install(K3s, &Options { name: "nvidia", ..options(K3s) }).unwrap();
    let text = host.text(config_of(K3s));
    let guard = "{{ if not (index .ExtraRuntimes \"nvidia\").RuntimeType }}\n[plugins.";
    assert!(text.contains(guard) && text.contains("\n{{ end }}\n# The end"), "{text}");
}

#[test]
fn an_unusable_file_is_refused_with_the_reason() {
    for (engine, text, reason) in [
        (Docker, "{\"runtimes\": {},}", "not valid JSON"),
        (Docker, r#"{"runtimes": {}, "runtimes": {}}"#, "twice"),
        (Docker, "[]", "top level is not an object"),
        (Docker, "{\"runtimes\": []}", "runtimes is not an object"),
        (Podman, "engine = 1", "engine is not a table"),
        (Crio, "\n[crio", "not valid TOML: line 2"),
        (Containerd, "[plugins.cri]", "containerd config dump"),
        (Containerd, "version = 1", "containerd config dump"),
        (Containerd, "version = 2\ndisabled_plugins = ['cri']", "disables the CRI plugin"),
        (K3s, "", "start k3s once"),
    ] {
        let mut host = Host::with(&[(config_of(engine), text)]);
        let error = format!("{:#}", host.install(engine, &options(engine)).err().unwrap());
        assert!(error.contains(reason), "{engine}: {error}");
    }
}

#[test]
fn unusable_options_are_refused_with_the_reason() {
    for (engine, options, reason) in [
        (Docker, Options { name: "runc", ..options(Docker) }, "use --default"),
        (K3s, Options { default: true, ..options(K3s) }, "--default does not apply"),
        (Enroot, Options { program: "/a b/gpushim", ..options(Enroot) }, "would need quoting"),
        (Slurm, Options { program: "/%u/gpushim", ..options(Slurm) }, "would need quoting"),
    ] {
        let error = Host::default().install(engine, &options).err().unwrap().to_string();
        assert!(error.contains(reason), "{engine}: {error}");
    }
}
