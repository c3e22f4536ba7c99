//! Checks the CDI specs for invalid files, conflicts and stale contents.

use std::collections::BTreeSet;
use std::path::Path;

use gpushim_cdi::{QualifiedName, Spec, SpecFile};
use gpushim_config::Config;
use gpushim_core::facts::gpu::Driver;
use gpushim_core::wire::hook::calls_gpushim;
use gpushim_core::wire::spec::is_generated;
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
    let Some(reason) = why_stale(&file.spec, driver, config) else {
        let reason = hooks::why_skipped(&file.spec)?;
        let finding = format!("a hook of {} is skipped, as {reason}", path.display());
        return Some(Finding::warning("specs", finding, disable_command(path)));
    };
    let fix = if is_generated(file) && kind.ends_with("/gpu") {
        let dir = shell::quote(path.parent().unwrap_or(path));
        format!("sudo gpushimctl generate --kind {kind} --output {dir}")
    } else {
        disable_command(path)
    };
    Some(Finding::fault("specs", format!("{} is stale: {reason}", path.display()), fix))
}

/// A spec is stale if it was generated for another driver, or names a device or a program that is gone.
fn why_stale(spec: &Spec, driver: Option<&Driver>, config: &Config) -> Option<String> {
    if let Some(driver) = driver
        && let Some(hook) = spec.container_edits.hooks.iter().find(|hook| calls_gpushim(hook))
        && !hook.args.concat().contains(&driver.version)
    {
        return Some(format!(
            "its hook {} is set up for a driver other than {}",
            hook.path.display(),
            driver.version
        ));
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

fn disable_command(spec: &Path) -> String {
    format!("sudo mv {0} {0}.off", shell::quote(spec))
}
