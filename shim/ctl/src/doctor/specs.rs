//! Checks the CDI specs for invalid files, conflicts and stale contents.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpushim_cdi::{QualifiedName, Spec, SpecFile};
use gpushim_config::Config;
use gpushim_core::facts::gpu::Driver;
use gpushim_core::wire::hook::Hook;
use gpushim_core::wire::spec::{apptainer_libraries, is_generated};
use gpushim_host::probe::specs::{expected_nodes, fit_to_host};
use gpushim_host::probe::{Pending, spec_files};

use super::finding::{Finding, problems_or_ok};
use super::hooks;
use crate::shell;

pub fn check(config: &Config, driver: Option<&Driver>) -> Vec<Finding> {
    let registry = spec_files::load_all(&config.cdi_dirs);
    let mut faults = Vec::new();
    for problem in registry.problems() {
        faults.push(Finding::fault("specs", problem.to_string(), disable_command(&problem.path)));
    }
    // A file defines many names, and is reported once for each kind of fault.
    let mut conflicting = BTreeSet::new();
    let mut checked = BTreeSet::new();
    for (name, file) in registry.names() {
        match file {
            Ok(file) => {
                if checked.insert(&file.path) {
                    faults.extend(check_file(file, driver, config));
                }
            }
            Err(conflict) => {
                let later = registry.conflict_over(name).map_or(Path::new(""), |(_, later)| later);
                if conflicting.insert(later) {
                    let fix = disable_command(later);
                    faults.push(Finding::fault("specs", conflict.to_string(), fix));
                }
            }
        }
    }
    problems_or_ok(faults, "specs", format!("{} CDI names", registry.names().count()))
}

fn check_file(file: &SpecFile, driver: Option<&Driver>, config: &Config) -> Option<Finding> {
    let (kind, path) = (&file.spec.kind, &file.path);
    let Some(reason) = why_stale(file, driver, config) else {
        let reason = hooks::why_skipped(&file.spec)?;
        let finding = format!("a hook of {} is skipped, as {reason}", path.display());
        return Some(Finding::warning("specs", finding, disable_command(path)));
    };
    let fix = if is_generated(file) && kind.ends_with("/gpu") {
        let dir = shell::quote(path.parent().unwrap_or(path));
        let has_binds = apptainer_libraries(&file.spec).next().is_some();
        let no_hooks = if has_binds { " --no-hooks" } else { "" };
        format!("sudo gpushimctl generate{no_hooks} --kind {kind} --output {dir}")
    } else {
        disable_command(path)
    };
    Some(Finding::fault("specs", format!("{} is stale: {reason}", path.display()), fix))
}

/// A spec is stale if it was generated for another driver, or names a device or a file that is gone.
fn why_stale(file: &SpecFile, driver: Option<&Driver>, config: &Config) -> Option<String> {
    let spec = &file.spec;
    if is_generated(file)
        && let Some(reason) = why_driver_is_stale(spec, driver)
    {
        return Some(reason);
    }
    let name = QualifiedName { kind: spec.kind.clone(), device: String::new() };
    let expected = expected_nodes(std::slice::from_ref(&name), config, &Pending::default());
    let device_edits = spec.devices.iter().map(|device| &device.container_edits);
    for edits in device_edits.chain([&spec.container_edits]) {
        if let Err(error) = fit_to_host(&name, &mut edits.clone(), &expected) {
            return Some(format!("{error:#}"));
        }
    }
    hooks::why_broken(spec)
}

/// `spec` is one that gpushim generated, with or without hooks.
fn why_driver_is_stale(spec: &Spec, driver: Option<&Driver>) -> Option<String> {
    let edits = &spec.container_edits;
    let mut libraries: Vec<PathBuf> = apptainer_libraries(spec).map(PathBuf::from).collect();
    for hook in &edits.hooks {
        if let Some(Hook::Driver { mount, .. }) = Hook::in_arguments(&hook.args) {
            libraries.extend(mount.files.libraries().map(|(dir, library)| dir.join(&library.0)));
        }
    }
    let is_for = |version: &str| {
        let suffix = format!(".so.{version}");
        libraries.iter().any(|path| path.to_string_lossy().ends_with(&suffix))
    };
    if let Some(Driver { version, .. }) = driver
        && !libraries.is_empty()
        && !is_for(version)
    {
        return Some(format!("it was generated for a driver other than {version}"));
    }
    let sources = edits.mounts.iter().map(|mount| &mount.host_path);
    let missing = sources.chain(&libraries).find(|path| path.is_absolute() && !path.exists())?;
    Some(format!("{} is missing", missing.display()))
}

fn disable_command(spec: &Path) -> String {
    format!("sudo mv {0} {0}.off", shell::quote(spec))
}
