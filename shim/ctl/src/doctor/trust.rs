//! Checks that no other user can replace a program that an engine runs.

use gpushim_config::Config;
use gpushim_host::runtime::Runtime;
use gpushim_host::system::programs::sibling_program;
use gpushim_host::system::trust;

use super::finding::Finding;
use crate::shell;

pub fn check(config: &Config) -> Vec<Finding> {
    let own = ["gpushim", "gpushimctl"].map(sibling_program).into_iter().flatten();
    let runtime = Runtime::find(None, config).map(|runtime| runtime.0);
    let programs = own.chain(runtime).filter(|program| program.exists());
    let faults = programs.filter_map(|program| {
        let error = trust::check(&program).err()?;
        let finding = format!("another user can replace {}: {error}", program.display());
        Some(Finding::fault("permissions", finding, format!("namei -l {}", shell::quote(&program))))
    });
    faults.collect()
}
