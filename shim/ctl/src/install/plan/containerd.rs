//! containerd: a runtime for the CRI plugin, in the main configuration file or one that it imports,
//! and in each later file that would override it.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::common::{Options, Plan};
use super::layers::{Layer, layers};
use super::setup::{ConfigFile, Setup, strings};
use super::{cri, versions};
use crate::install::change::Change;
use crate::install::engine::Engine;
use crate::install::key::Key;

pub const MAIN_FILE: &str = "/etc/containerd/config.toml";

pub fn plan(options: &Options, setup: &Setup) -> Result<Plan> {
    ensure_cri_is_enabled(setup)?;
    ensure_version_is_supported(setup)?;
    let index = setup.position(options.config);
    if index > 0 {
        ensure_import_can_be_used(index, setup)?;
    }

    let layers = layers(Engine::Containerd, setup, options.name);
    let targets = targets(options, &layers, index);
    if options.default && versions::replaces_sections(setup) {
        targets.iter().try_for_each(|layer| ensure_default_can_be_set(layer.file))?;
    }
    let changes = targets.into_iter().map(|layer| register(options, layer, setup)).collect();
    Ok(Plan { changes, notes: vec![options.runtime_class_note()] })
}

/// The layers to change. If containerd ignores the runtimes in the one at `index`, they include each
/// one whose runtimes it uses, so that the default keeps its entry when any of those is removed.
fn targets<'l>(options: &Options, layers: &'l [Layer<'l>], index: usize) -> Vec<&'l Layer<'l>> {
    let mut targets: Vec<_> = options.targets(layers).collect();
    if layers.get(index).is_some_and(|layer| !layer.counts) {
        for layer in layers.iter().rev().filter(|layer| layer.counts) {
            let is_needed = layer.runtimes().is_object() || !targets.iter().any(|t| t.counts);
            if is_needed && !targets.iter().any(|target| target.file.path == layer.file.path) {
                targets.push(layer);
            }
        }
    }
    targets
}

fn register(options: &Options, layer: &Layer, setup: &Setup) -> Change {
    let Layer { file, registration, .. } = layer;
    if versions::would_hide_runtimes(file, setup) {
        // A default without its entry stops containerd once the file that has the entry is removed.
        let default = options.default && layer.default().is_some();
        return Options { default, ..*options }.register(layer, &json!({}), Vec::new());
    }
    let mut settings = Vec::new();
    let overall = versions::overall(setup);
    if file.path == options.config && (overall.is_none() || file.document == json!({})) {
        // Version 2 is the one that both containerd 1 and containerd 2 can read.
        settings.push((Key::new(&["version"]), overall.unwrap_or(2).into()));
    }
    let sections = versions::merged_with(file, setup);
    // Listing any runtime replaces containerd's built-in list, so runc must then be listed too.
    if sections.iter().all(|section| section["runtimes"].is_null()) {
        settings.push(cri::plain_runc(registration));
    }
    options.register(layer, &cri::runtime_entry(options, &sections), settings)
}

fn ensure_cri_is_enabled(setup: &Setup) -> Result<()> {
    let is_cri =
        |plugin: &&str| plugin.ends_with("cri") || plugin.starts_with("io.containerd.cri.");
    for ConfigFile { path, document } in &setup.files {
        if let Some(plugin) = strings(&document["disabled_plugins"]).find(is_cri) {
            bail!(
                "{} disables the CRI plugin, so no pod can run; remove {plugin:?} from its \
                 disabled_plugins",
                path.display()
            );
        }
    }
    Ok(())
}

/// Version 2 differs from version 1 only in the plugins' names. So an install can give a version
/// to a configuration that has none, if that names no plugin.
fn ensure_version_is_supported(setup: &Setup) -> Result<()> {
    let names_plugin = |file: &&ConfigFile| plugin_names(file).next().is_some();
    let file = match versions::overall(setup) {
        Some(2..) => return setup.files.iter().try_for_each(ensure_names_are_full),
        Some(_) => setup.files.iter().rfind(|file| versions::declared(file).is_some()),
        None => setup.files.iter().find(names_plugin),
    };
    let Some(file) = file else { return Ok(()) };
    bail!(
        "{} is of version 1; set `version = 2` at its top, and give each plugin the full name \
         that `containerd config dump` shows, such as {:?} for cri",
        file.path.display(),
        versions::V2_PLUGIN
    )
}

/// A file that was given a version by hand can still have names of version 1. containerd 1 does
/// not start with those.
fn ensure_names_are_full(file: &ConfigFile) -> Result<()> {
    let Some(name) = plugin_names(file).find(|name| !name.contains('.')) else { return Ok(()) };
    bail!(
        "{} has the plugin name {name:?}, which is of version 1; remove that plugin, or give it \
         the full name that `containerd config default` shows",
        file.path.display()
    )
}

fn plugin_names(file: &ConfigFile) -> impl Iterator<Item = &str> {
    let lists = ["disabled_plugins", "required_plugins"].map(|key| &file.document[key]);
    let tables = file.document["plugins"].as_object().into_iter().flatten();
    tables.map(|(name, _)| name.as_str()).chain(lists.into_iter().flat_map(strings))
}

/// The user chose an imported file, so the install must not depend on changing an earlier one.
fn ensure_import_can_be_used(index: usize, setup: &Setup) -> Result<()> {
    let file = &setup.files[index];
    if versions::replaces_sections(setup)
        && !versions::has_v2_plugin(file)
        && let Some(earlier) = setup.files[..index].iter().rfind(|f| versions::has_v2_plugin(f))
    {
        bail!(
            "{} would lose its CRI settings, because containerd 1 takes them all from the last \
             file that has any; leave out --config",
            earlier.path.display()
        );
    }
    ensure!(
        versions::has_version_in_use(file, setup),
        "containerd takes its runtimes from a file of another version; leave out --config"
    );
    Ok(())
}

/// With these old settings, containerd 1's CRI plugin refuses or ignores a new default runtime.
fn ensure_default_can_be_set(file: &ConfigFile) -> Result<()> {
    let cri = &file.document["plugins"][versions::V2_PLUGIN];
    let old_default = cri["containerd"]["default_runtime"]["runtime_type"].as_str();
    for (key, is_set) in [
        ("systemd_cgroup", cri["systemd_cgroup"] == true),
        ("no_pivot", cri["containerd"]["no_pivot"] == true),
        ("default_runtime", old_default.is_some_and(|shim| !shim.is_empty())),
    ] {
        ensure!(
            !is_set,
            "{} has the deprecated setting {key}, with which gpushim cannot be the default \
             runtime; remove it, or leave out --default",
            file.path.display()
        );
    }
    Ok(())
}
