//! containerd: a runtime for the CRI plugin, in the main configuration file or one that it imports.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use gpushim_config::Glob;
use serde_json::{Value, json};

use super::common::{Options, Plan, TomlFile};
use super::cri;
use crate::install::format::Format;
use crate::install::key::Key;
use crate::install::registration::Registration;

pub const MAIN_FILE: &str = "/etc/containerd/config.toml";

pub struct Facts {
    /// The text of the file to change.
    pub text: String,
    /// `MAIN_FILE`, if it can be read.
    pub main: Option<TomlFile>,
    /// The files that match the `import_patterns` of the file to change.
    pub imports: Vec<TomlFile>,
}

/// The absolute glob patterns that the file at `path`, which contains `text`, imports.
pub fn import_patterns(path: &Path, text: &str) -> Result<Vec<PathBuf>> {
    Ok(patterns_in(path, &Format::Toml.parse(text)?))
}

fn patterns_in(path: &Path, document: &Value) -> Vec<PathBuf> {
    let dir = path.parent().unwrap_or(path);
    strings(&document["imports"]).map(|pattern| dir.join(pattern)).collect()
}

fn strings(array: &Value) -> impl Iterator<Item = &str> {
    array.as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub fn plan(options: &Options, facts: &Facts) -> Result<Plan> {
    let target = Format::Toml.parse(&facts.text)?;
    let importer = facts.main.as_ref().filter(|main| is_imported_by(main, options.config));
    let importer = importer.map(|main| &main.document);
    let version = choose_version(&target, importer)?;
    ensure!(
        !strings(&target["disabled_plugins"]).any(|plugin| plugin.ends_with("cri")),
        "it disables the CRI plugin, so no pod can run; enable the plugin first"
    );
    if version == 2 {
        ensure_nothing_is_overridden(&target, importer, &facts.imports)?;
    }

    let mut settings = Vec::new();
    if target["version"].is_null() {
        settings.push((Key::new(&["version"]), version.into()));
    }
    let mut documents: Vec<Value> = importer.into_iter().cloned().collect();
    documents.push(target);
    documents.extend(facts.imports.iter().map(|file| file.document.clone()));

    let section = cri::section(version);
    let runtimes = section.join(&["runtimes"]);
    // Listing any runtime replaces containerd's built-in list, so runc must then be listed too.
    if runtimes.last_in(&documents).is_none() {
        settings.push((runtimes.join(&["runc", "runtime_type"]), cri::RUNC_SHIM.into()));
    }
    let registration = Registration {
        format: Format::Toml,
        runtimes,
        name: options.name.into(),
        program: Key::new(&["options", "BinaryName"]),
        default: section.join(&["default_runtime_name"]),
    };
    let entry = cri::runtime_entry(options, version, &documents);
    let change = options.register(registration, &entry, settings);
    Ok(Plan { changes: vec![change], notes: vec![options.runtime_class_note()] })
}

fn is_imported_by(main: &TomlFile, path: &Path) -> bool {
    let matches =
        |pattern: &PathBuf| Glob::new(&pattern.to_string_lossy()).matches(&path.to_string_lossy());
    path != main.path && patterns_in(&main.path, &main.document).iter().any(matches)
}

/// The configuration version of `target`. An empty file takes the version of its importer.
fn choose_version(target: &Value, importer: Option<&Value>) -> Result<u64> {
    let importer_version = importer.and_then(|main| main["version"].as_u64());
    let importer_version = importer_version.filter(|version| *version >= 2);
    let version = match target["version"].as_u64() {
        Some(version @ 2..) => version,
        // Version 2 is the one that both containerd 1 and containerd 2 can read.
        None if *target == json!({}) => importer_version.unwrap_or(2),
        _ => bail!(
            "it is not of version 2 or 3; replace it with the output of `containerd config dump`"
        ),
    };
    // containerd 2 drops the runtimes of a version 2 file if a version 3 file also lists runtimes.
    ensure!(
        importer_version.is_none_or(|other| cri::section(other) == cri::section(version)),
        "{MAIN_FILE} imports it but has another version; give both files the same version"
    );
    Ok(version)
}

/// containerd 1 does not merge files: it takes a plugin's whole section from the last file that
/// has one. This fails if gpushim's section would override another, or be overridden.
fn ensure_nothing_is_overridden(
    target: &Value,
    importer: Option<&Value>,
    imports: &[TomlFile],
) -> Result<()> {
    let has_section = |document: &Value| !document["plugins"][cri::V2_PLUGIN].is_null();
    if importer.is_some_and(has_section) && !has_section(target) {
        bail!("{MAIN_FILE} imports it and would lose its CRI settings; install into that file");
    }
    if let Some(import) = imports.iter().find(|import| has_section(&import.document)) {
        bail!(
            "{} is imported, and would override gpushim's CRI settings; pass that file to --config",
            import.path.display()
        );
    }
    Ok(())
}
