//! What must change besides an install's own edits when it is undone. Other tools copy gpushim's
//! entry into their files, and no engine starts if its default runtime is missing.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::Value;

use super::common::{Options, Plan};
use super::layers::{Layer, default_flag, layers, runtime_flag};
use super::setup::Setup;
use super::{cri, versions};
use crate::install::change::Change;
use crate::install::engine::Engine;
use crate::install::key::{Key, Setting};

/// An install whose own edits have been undone.
pub struct Undone<'a> {
    pub engine: Engine,
    pub options: Options<'a>,
    /// The runtime's entry as the install found it, and as it left it.
    pub entry_before: Value,
    pub entry_after: Value,
    /// The default runtimes that the edited files both named and defined before the install.
    pub defaults_before: Vec<String>,
    /// The files that are again exactly as the install found them.
    pub restored: Vec<PathBuf>,
    /// Whether an install of the same name follows this one.
    pub is_repeated: bool,
    /// Whether another install of the same name remains in the engine.
    pub is_shared: bool,
}

pub fn plan(undone: &Undone, setup: &Setup) -> Result<Plan> {
    let Undone { engine, options: Options { name, program, config, default }, .. } = *undone;
    let layers = layers(engine, setup, name);
    // NVIDIA's toolkit starts its drop-in as a copy of containerd's whole CRI section.
    let is_copy = |layer: &Layer| {
        let is_main_file = layer.file.path == config && setup.position(config) == 0;
        engine.is_containerd() && !undone.is_shared && !is_main_file && layer.program() == program
    };
    let keeps_entry = |layer: &Layer| {
        if is_copy(layer) { !undone.entry_before.is_null() } else { !layer.entry().is_null() }
    };
    let stays_defined = undone.is_repeated
        || needs_no_entry(engine, setup, name)
        || layers.iter().any(|layer| layer.counts && keeps_entry(layer));
    if let Some(flag) = default_flag(engine, &setup.launch)
        && flag.value == name
        && !stays_defined
    {
        bail!(
            "{engine} is started with {flag}, and would not start without that runtime; first {}",
            flag.removal()
        );
    }

    let mut plan = Plan { changes: Vec::new(), notes: Vec::new() };
    for layer in &layers {
        let (path, registration) = (layer.file.path.clone(), layer.registration.clone());
        let mut settings = if is_copy(layer) { restore_entry(undone, layer) } else { Vec::new() };
        if layer.default() == Some(name) && (!stays_defined || (default && is_copy(layer))) {
            settings.push((registration.default.clone(), earlier_default(undone, layer)));
        } else if layer.default().is_some_and(|default| has_gone(undone, default, setup)) {
            settings.push((registration.default.clone(), Value::Null));
        }
        if would_lack_runc(undone, layer, setup, &settings) {
            settings.push(cri::plain_runc(&registration));
        }
        let runs_gpushim = layer.program() == program || layer.program()[0] == program;
        if runs_gpushim && !is_copy(layer) && !undone.is_shared {
            plan.notes.push(format!(
                "{} has an entry for gpushim that this install did not write. Remove it before \
                 you remove gpushim.",
                path.display()
            ));
        }
        if !settings.is_empty() {
            plan.changes.push(Change::Settings { path, registration, settings });
        }
    }
    Ok(plan)
}

fn needs_no_entry(engine: Engine, setup: &Setup, name: &str) -> bool {
    let has_crun = matches!(engine, Engine::Podman | Engine::Crio);
    let is_built_in = name == "runc" || (name == "crun" && has_crun);
    is_built_in || runtime_flag(engine, &setup.launch, name).is_some()
}

/// Whether `name` was the default before the install, and its entry has been removed since.
fn has_gone(undone: &Undone, name: &str, setup: &Setup) -> bool {
    undone.defaults_before.iter().any(|default| default == name)
        && !needs_no_entry(undone.engine, setup, name)
        && layers(undone.engine, setup, name).iter().all(|layer| layer.entry().is_null())
}

/// Whether `settings` leave containerd 1 with runc as its default and a list of runtimes without
/// runc. NVIDIA's toolkit can write such a list, which does no harm while gpushim's file follows it.
fn would_lack_runc(undone: &Undone, layer: &Layer, setup: &Setup, settings: &[Setting]) -> bool {
    let Layer { file, registration, counts } = layer;
    let runtimes = layer.runtimes();
    let default = match settings.iter().find(|(key, _)| *key == registration.default) {
        Some((_, default)) => default.as_str(),
        None => layer.default(),
    };
    undone.engine == Engine::Containerd
        && versions::replaces_sections(setup)
        && *counts
        && !undone.restored.contains(&file.path)
        && default.is_none_or(|name| name == "runc")
        && runtimes.is_object()
        && runtimes["runc"].is_null()
}

fn restore_entry(undone: &Undone, layer: &Layer) -> Vec<Setting> {
    let entry = layer.registration.entry();
    if undone.entry_before.is_null() {
        return vec![(entry, Value::Null)];
    }
    let written = Key::new(&[]).flatten(&undone.entry_after).into_iter();
    written.map(|(key, _)| (entry.concat(&key), key.get(&undone.entry_before).clone())).collect()
}

/// The default from before the install if this file defines that runtime, and otherwise none.
fn earlier_default(undone: &Undone, layer: &Layer) -> Value {
    let is_usable = |name: &&String| {
        let is_removed = *name == undone.options.name && undone.entry_before.is_null();
        !is_removed && !layer.runtimes()[*name].is_null()
    };
    undone.defaults_before.iter().rfind(is_usable).cloned().into()
}
