//! Looking for the programs that hooks call.

use std::path::{Path, PathBuf};

use gpushim_core::container::Container;
use gpushim_core::facts::specs::SpecDevices;
use gpushim_core::plan::toolkit_hooks;

use crate::log::PassOver;

/// The programs of NVIDIA's toolkit that the container's hooks call, and that the host lacks.
pub fn missing_toolkit_programs(container: &Container, specs: &SpecDevices) -> Vec<PathBuf> {
    let programs = toolkit_hooks::programs(container, specs).into_iter();
    programs.filter(|program| is_missing(program)).map(PathBuf::from).collect()
}

/// A program that this caller may not look at, or that has a relative path, is left to the runtime.
pub fn is_missing(program: &Path) -> bool {
    program.is_absolute() && program.try_exists().pass_over(program.display()) == Some(false)
}
