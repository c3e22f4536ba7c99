//! Reading a scheduler's configuration.

use std::fs;
use std::path::Path;

use gpushim_core::caller::Caller;
use gpushim_core::scheduler::ConfigFile;

use crate::log::PassOver;

/// This also ends a loop of files that include each other.
const MAX_INCLUDE_DEPTH: u32 = 4;

/// Whether the first readable configuration file says that the scheduler allocates GPUs.
pub fn allocates_gpus(config: &ConfigFile, caller: &Caller) -> bool {
    // The variable comes from the caller, because an image must not choose a file for root to read.
    let mut files = caller.env.get(config.variable).into_iter().chain(config.paths.iter().copied());
    files.find_map(|file| read(config, file.as_ref(), 0)).unwrap_or(false)
}

fn read(config: &ConfigFile, file: &Path, depth: u32) -> Option<bool> {
    tracing::debug!("probing {}", file.display());
    let bytes = fs::read(file).pass_over(file.display())?;
    let settings = (config.parse)(&String::from_utf8_lossy(&bytes));
    let in_included = |name: &String| {
        depth < MAX_INCLUDE_DEPTH
            && read(config, &file.with_file_name("").join(name), depth + 1) == Some(true)
    };
    Some(settings.schedules_gpus || settings.includes.iter().any(in_included))
}
