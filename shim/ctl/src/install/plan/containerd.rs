//! containerd: a runtime for the CRI plugin, in the main configuration file or one that it imports,
//! and in each later file that would override it.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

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
    let mut targets: Vec<_> = options.targets(&layers).collect();
    if !targets.iter().any(|layer| layer.counts) {
        targets.extend(layers.iter().rfind(|layer| layer.counts));
    }
    if options.default && versions::replaces_sections(setup) {
        targets.iter().try_for_each(|layer| ensure_default_can_be_set(layer.file))?;
    }
    let changes = targets.into_iter().map(|layer| register(options, layer, setup)).collect();
    Ok(Plan { changes, notes: vec![options.runtime_class_note()] })
}

fn register(options: &Options, layer: &Layer, setup: &Setup) -> Change {
    let Layer { file, registration, .. } = layer;
    let version = versions::of_section(file, setup);
    if version > versions::in_use(setup) {
        // A runtime in this file would make containerd drop those of the version 2 files.
        return options.register(layer, &json!({}), Vec::new());
    }
    let mut settings = Vec::new();
    let overall = versions::overall(setup);
    if file.path == options.config && (overall.is_none() || file.document == json!({})) {
        // Version 2 is the one that both containerd 1 and containerd 2 can read.
        settings.push((Key::new(&["version"]), overall.unwrap_or(2).into()));
    }
    let merged = setup
        .files
        .iter()
        .filter(|other| other.path == file.path || !versions::replaces_sections(setup));
    let documents: Vec<Value> = merged.map(|file| file.document.clone()).collect();
    // Listing any runtime replaces containerd's built-in list, so runc must then be listed too.
    if registration.runtimes.last_in(&documents).is_none() {
        let runc = registration.runtimes.join(&["runc", "runtime_type"]);
        settings.push((runc, cri::RUNC_SHIM.into()));
    }
    options.register(layer, &cri::runtime_entry(options, version, &documents), settings)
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
    let names_plugin = |file: &&ConfigFile| {
        let lists = ["disabled_plugins", "required_plugins"].map(|key| &file.document[key]);
        file.document["plugins"].as_object().is_some_and(|plugins| !plugins.is_empty())
            || lists.into_iter().flat_map(strings).next().is_some()
    };
    let file = match versions::overall(setup) {
        Some(2..) => None,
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
        versions::of_section(file, setup) == versions::in_use(setup),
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
