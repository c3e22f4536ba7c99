//! containerd's CRI plugin, and k3s, which makes that configuration from a template.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use gpushim::sys::names_in;
use gpushim_config::Glob;
use serde_json::{Value, json};

use super::Setup;
use super::change::Change;
use super::settings::{Format, Key};

const K3S_DIR: &str = "/var/lib/rancher/k3s/agent/etc/containerd";
const MAIN_FILE: &str = "/etc/containerd/config.toml";
const RUNC_SHIM: &str = "io.containerd.runc.v2";

/// The one that is in use, or else the one for the version that k3s writes.
pub fn k3s_template() -> PathBuf {
    let [newer, older] =
        ["config-v3.toml.tmpl", "config.toml.tmpl"].map(|name| Path::new(K3S_DIR).join(name));
    let writes_v3 =
        || read(&newer.with_file_name("config.toml")).is_ok_and(|config| config["version"] == 3);
    if newer.exists() || !older.exists() && writes_v3() { newer } else { older }
}

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let usage = format!("Pods use it through a RuntimeClass with the handler {}.", setup.name);
    if setup.config.extension().is_some_and(|extension| extension == "tmpl") {
        return Ok((vec![extend_template(setup)?], vec![usage]));
    }
    let own = Format::Toml.parse(&setup.text()?)?;
    let mut settings = Vec::new();
    let main = read(MAIN_FILE.as_ref()).unwrap_or_default();
    let is_imported = import_patterns(&main, MAIN_FILE.as_ref()).any(|pattern| {
        Glob::new(&pattern.to_string_lossy()).matches(&setup.config.to_string_lossy())
    });
    let is_imported = is_imported && setup.config != Path::new(MAIN_FILE);
    let importers_version = main["version"].as_u64().filter(|version| is_imported && *version >= 2);
    let version = match own["version"].as_u64() {
        Some(version @ 2..) => version,
        // containerd 1 and 2 both read version 2.
        None if own == json!({}) => {
            let version = importers_version.unwrap_or(2);
            settings.push((Key::new(&["version"]), version.into()));
            version
        }
        _ => bail!(
            "it is not of version 2 or 3; replace it with the output of `containerd config dump`"
        ),
    };
    // containerd 2 drops the runtimes of a version 2 file where another has version 3's.
    ensure!(
        importers_version.is_none_or(|other| cri_key(other) == cri_key(version)),
        "{MAIN_FILE} imports it, and is of another version; give both the same"
    );
    let mut disabled =
        own["disabled_plugins"].as_array().into_iter().flatten().filter_map(Value::as_str);
    ensure!(
        !disabled.any(|plugin| plugin.ends_with("cri")),
        "it disables the CRI plugin, so no pod runs here; enable that first"
    );

    let cri = cri_key(version);
    // containerd 1 takes a plugin's whole section from the last file that has one.
    let has_section = |document: &Value| {
        version == 2 && !document["plugins"]["io.containerd.grpc.v1.cri"].is_null()
    };
    ensure!(
        !(is_imported && has_section(&main) && !has_section(&own)),
        "{MAIN_FILE} imports it, and would lose its own CRI settings to it; install there instead"
    );
    let mut documents: Vec<Value> =
        is_imported.then_some(main).into_iter().chain([own.clone()]).collect();
    for path in imports(&own, setup.config) {
        let import = read(&path)?;
        ensure!(
            !has_section(&import),
            "{} is imported, and would replace the CRI settings; give it as --config",
            path.display()
        );
        documents.push(import);
    }
    // A file that lists runtimes replaces the built-in list.
    if documents.iter().all(|document| cri.join(&["runtimes"]).get(document).is_null()) {
        settings.push((cri.join(&["runtimes", "runc", "runtime_type"]), RUNC_SHIM.into()));
    }
    let (keys, entry) = (
        [cri.join(&["runtimes"]), cri.join(&["default_runtime_name"])],
        runtime_entry(setup, &cri, &documents),
    );
    Ok((
        vec![setup.register(Format::Toml, keys, &["options", "BinaryName"], &entry, settings)],
        vec![usage],
    ))
}

fn cri_key(version: u64) -> Key {
    let plugin =
        if version == 2 { "io.containerd.grpc.v1.cri" } else { "io.containerd.cri.v1.runtime" };
    Key::new(&["plugins", plugin, "containerd"])
}

/// runc's settings, such as `SystemdCgroup`, and then ours.
fn runtime_entry(setup: &Setup, cri: &Key, documents: &[Value]) -> Value {
    let (runtimes, ours) = (cri.join(&["runtimes"]), cri.join(&["runtimes", setup.name]));
    let last = |key: Key| key.last_in(documents);
    let default = last(cri.join(&["default_runtime_name"])).and_then(Value::as_str);
    // Version 3's files are merged key by key, and containerd 1 takes the last one's entry.
    let combine = if *cri == cri_key(2) { |_, later| later } else { merge };
    let merged = |name: &str| {
        let entries = documents.iter().map(|document| runtimes.join(&[name]).get(document));
        entries.filter(|entry| entry.is_object()).cloned().reduce(combine)
    };
    let mut models = default.into_iter().chain(["runc"]).filter_map(merged);
    let model = models
        .find(|runtime| runtime["runtime_type"].as_str().is_none_or(|shim| shim == RUNC_SHIM));
    let mut runtime = model.unwrap_or(json!({}));
    if !runtime["options"].is_object() {
        runtime["options"] = json!({});
    }
    runtime["options"]["BinaryName"] = setup.program.into();
    runtime["runtime_type"] = RUNC_SHIM.into();
    // A pod must not write CDI names or an engine's keys. Container annotations are a device plugin's.
    for (key, added) in
        [("pod_annotations", "gpushim/*"), ("container_annotations", "cdi.k8s.io/*")]
    {
        let is_harmless = |pattern: &&str| {
            let guarded = ["cdi.k8s.io/", "io.kubernetes."];
            let fixed = pattern.split(['*', '?', '[']).next().unwrap_or_default();
            *pattern != added
                && !guarded
                    .iter()
                    .any(|prefix| prefix.starts_with(fixed) || fixed.starts_with(prefix))
        };
        let earlier = last(ours.join(&[key])).and_then(Value::as_array).into_iter().flatten();
        runtime[key] =
            earlier.filter_map(Value::as_str).filter(is_harmless).chain([added]).collect();
    }
    runtime
}

fn merge(mut earlier: Value, later: Value) -> Value {
    match later {
        Value::Object(fields) if earlier.is_object() => {
            for (name, value) in fields {
                earlier[&name] = merge(earlier[&name].take(), value);
            }
            earlier
        }
        later => later,
    }
}

fn import_patterns(config: &Value, path: &Path) -> impl Iterator<Item = PathBuf> {
    let patterns = config["imports"].as_array().into_iter().flatten().filter_map(Value::as_str);
    patterns.map(move |pattern| path.parent().unwrap_or(path).join(pattern))
}

fn imports(config: &Value, path: &Path) -> Vec<PathBuf> {
    let matching = |pattern: PathBuf| {
        let glob = Glob::new(&pattern.file_name().unwrap_or_default().to_string_lossy());
        let names = names_in(pattern.parent().unwrap_or(&pattern))
            .into_iter()
            .filter(move |name| glob.matches(name));
        names.map(move |name| pattern.with_file_name(name))
    };
    import_patterns(config, path).flat_map(matching).filter(|file| file != path).collect()
}

fn read(path: &Path) -> Result<Value> {
    Format::Toml.read(path)
}

fn extend_template(setup: &Setup) -> Result<Change> {
    ensure!(
        !setup.default,
        "k3s makes only the runtimes that it knows its default; leave out --default"
    );
    let Ok(generated) = read(&setup.config.with_file_name("config.toml")) else {
        bail!(
            "k3s has written no config.toml beside it to take runc's options from; start k3s once"
        );
    };
    let cri = cri_key(if setup.config.ends_with("config-v3.toml.tmpl") { 3 } else { 2 });
    let existing = cri.join(&["runtimes", setup.name]).get(&generated);
    ensure!(
        existing.is_null() || existing["options"]["BinaryName"] == setup.program,
        "k3s defines a runtime {0} itself, and a second would stop it; remove that runtime's program, \
         or give a RuntimeClass {0} the handler gpushim",
        setup.name
    );
    let base = Some(setup.text()?)
        .filter(|text| !text.trim().is_empty())
        .unwrap_or("{{ template \"base\" . }}\n".into());
    let settings =
        cri.join(&["runtimes", setup.name]).flatten(&runtime_entry(setup, &cri, &[generated]));
    Ok(Change::Block(setup.config.into(), base, Format::Toml.edit("", &settings)?))
}
