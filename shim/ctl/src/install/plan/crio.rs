//! CRI-O: a runtime in a drop-in file, modelled on CRI-O's default runtime.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::common::{Options, Plan};
use super::layers::{Layer, default_flag, layers, runtime_flag};
use super::setup::Setup;
use crate::install::engine::Engine;

pub fn plan(options: &Options, setup: &Setup) -> Result<Plan> {
    let options = options.beside_flags(Engine::Crio, setup)?;
    if let Some(flag) = runtime_flag(Engine::Crio, &setup.launch, options.name) {
        bail!(
            "crio is started with {flag}, which overrides a runtime of that name in this file; \
             {}, or choose another --name",
            flag.removal()
        );
    }
    let layers = layers(Engine::Crio, setup, options.name);
    let mut entry = model(setup, &layers).unwrap_or(json!({}));

    let mut notes = vec![options.runtime_class_note()];
    if let Some(path) = entry["runtime_path"].as_str()
        && path.contains("libexec")
    {
        notes.push(format!(
            "To have gpushim call the runtime that came with CRI-O, set runtimes = [{path:?}] in \
             gpushim's configuration."
        ));
    }
    entry["runtime_path"] = options.program.into();
    entry["runtime_type"] = "oci".into();
    entry["runtime_root"] = "/run/gpushim-crio".into();
    // CRI-O replaces the path of a runtime with the first key, and refuses one with the second.
    entry["inherit_default_runtime"] = Value::Null;
    entry["runtime_config_path"] = Value::Null;
    let register = |layer| options.register(layer, &entry, Vec::new());
    Ok(Plan { changes: options.targets(&layers).map(register).collect(), notes })
}

/// The entry to copy. With CRI-O's packages, nothing but a runtime's entry says where conmon is.
fn model(setup: &Setup, layers: &[Layer]) -> Option<Value> {
    let flag = default_flag(Engine::Crio, &setup.launch).map(|flag| flag.value);
    let default = flag.as_deref().or(layers.iter().rev().find_map(Layer::default));
    let entry_of = |name: &str| {
        let mut entries = layers.iter().rev().map(|layer| &layer.runtimes()[name]);
        entries.find(|entry| entry.is_object())
    };
    let is_oci = |entry: &&Value| matches!(entry["runtime_type"].as_str(), None | Some("" | "oci"));
    default.into_iter().chain(["crun", "runc"]).filter_map(entry_of).find(is_oci).cloned()
}
