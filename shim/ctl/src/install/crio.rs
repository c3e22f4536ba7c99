use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim::sys::names_in;
use serde_json::{Value, json};

use super::Setup;
use super::change::Change;
use super::settings::{Format, Key};

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let dir = Path::new("/etc/crio/crio.conf.d");
    let paths = ["/etc/crio/crio.conf".into()]
        .into_iter()
        .chain(names_in(dir).into_iter().map(|name| dir.join(name)));
    let mut documents = Vec::new();
    for path in paths.filter(|path: &PathBuf| path != setup.config && path.is_file()) {
        documents.push(Format::Toml.read(&path)?);
    }
    documents.push(Format::Toml.parse(&setup.text()?)?);

    let section = Key::new(&["crio", "runtime"]);
    let last = |key: Key| key.last_in(&documents);
    let default = last(section.join(&["default_runtime"])).and_then(Value::as_str);
    let model = default
        .into_iter()
        .chain(["crun", "runc"])
        .find_map(|name| last(section.join(&["runtimes", name])));
    // CRI-O's own packages keep conmon where only this entry says.
    let mut runtime = model.filter(|model| model.is_object()).cloned().unwrap_or(json!({}));
    let mut notes =
        vec![format!("Pods use it through a RuntimeClass with the handler {}.", setup.name)];
    if let Some(path) = runtime["runtime_path"].as_str().filter(|path| path.contains("libexec")) {
        notes.push(format!("To run CRI-O's own runtime behind it, set runtimes = [{path:?}] in gpushim's configuration."));
    }
    runtime["runtime_path"] = setup.program.into();
    runtime["runtime_type"] = "oci".into();
    runtime["runtime_root"] = "/run/gpushim-crio".into();

    let keys = [section.join(&["runtimes"]), section.join(&["default_runtime"])];
    Ok((vec![setup.register(Format::Toml, keys, &["runtime_path"], &runtime, Vec::new())], notes))
}
