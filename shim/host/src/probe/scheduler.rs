//! Reading a scheduler's configuration, and the caller's place among its processes.

use std::fs;
use std::iter::successors;
use std::os::unix::process::parent_id;
use std::path::Path;

use gpushim_core::caller::Caller;
use gpushim_core::scheduler::{ConfigFile, Lineage};

use crate::log::PassOver;
use crate::system::files::attribute;

/// This also ends a loop of files that include each other.
const MAX_INCLUDE_DEPTH: u32 = 4;
/// This also ends a loop that reused process IDs could make.
const MAX_ANCESTORS: usize = 64;

pub fn lineage() -> Lineage {
    let table = attribute("/proc/self/cgroup").unwrap_or_default();
    let cgroups = table.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    let parents = successors(name_and_parent(parent_id()), |(_, pid)| name_and_parent(*pid));
    Lineage {
        cgroups: cgroups.map(String::from).collect(),
        ancestors: parents.take(MAX_ANCESTORS).map(|(name, _)| name).collect(),
    }
}

fn name_and_parent(pid: u32) -> Option<(String, u32)> {
    if pid == 0 {
        return None;
    }
    // The line is `PID (NAME) STATE PARENT ...`, and the name may have any character.
    let line = attribute(format!("/proc/{pid}/stat"))?;
    let (name, rest) = line.split_once('(')?.1.rsplit_once(')')?;
    Some((name.into(), rest.split_whitespace().nth(1)?.parse().ok()?))
}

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
