//! The versions of containerd's files, which decide where its runtimes are listed and which of its
//! files count.

use super::setup::{ConfigFile, Setup};
use crate::install::key::Key;

/// The CRI plugin's name in a version 2 configuration.
pub const V2_PLUGIN: &str = "io.containerd.grpc.v1.cri";
const V3_PLUGIN: &str = "io.containerd.cri.v1.runtime";

/// The table that has `runtimes` and `default_runtime_name` in a configuration of `version`.
pub fn section(version: u64) -> Key {
    let plugin = if version == 2 { V2_PLUGIN } else { V3_PLUGIN };
    Key::new(&["plugins", plugin, "containerd"])
}

pub fn declared(file: &ConfigFile) -> Option<u64> {
    file.document["version"].as_u64().filter(|version| *version > 0)
}

/// The version of the whole configuration, which is that of the last file that has one.
pub fn overall(setup: &Setup) -> Option<u64> {
    setup.files.iter().rev().find_map(declared)
}

/// The version, 2 or 3, of the `section` in which `file` lists runtimes or would list them.
pub fn of_section(file: &ConfigFile, setup: &Setup) -> u64 {
    let has_section = |version: &u64| !section(*version).get(&file.document).is_null();
    let version = declared(file).or([3, 2].into_iter().find(has_section)).or(overall(setup));
    version.unwrap_or(2).clamp(2, 3)
}

/// The version of the `section` whose runtimes containerd uses. Up to release 2.2, it converts the
/// version 2 section only if the overall version is 2, and then keeps a version 3 list of runtimes.
pub fn in_use(setup: &Setup) -> u64 {
    let lists_runtimes = |version| {
        let key = section(version).join(&["runtimes"]);
        setup.files.iter().any(|file| !key.get(&file.document).is_null())
    };
    let is_converted = overall(setup) < Some(3) && lists_runtimes(2) && !lists_runtimes(3);
    if has_version_3(setup) && !is_converted { 3 } else { 2 }
}

/// containerd 1 does not merge files. It takes a plugin's whole section from the last file that
/// has one.
pub fn replaces_sections(setup: &Setup) -> bool {
    !setup.is_containerd_2 && !has_version_3(setup)
}

pub fn has_v2_plugin(file: &ConfigFile) -> bool {
    !file.document["plugins"][V2_PLUGIN].is_null()
}

/// Whether containerd uses the runtimes that `file` lists.
pub fn counts(file: &ConfigFile, setup: &Setup) -> bool {
    if replaces_sections(setup) {
        let last = setup.files.iter().rfind(|file| has_v2_plugin(file));
        return last.is_none_or(|last| last.path == file.path);
    }
    of_section(file, setup) == in_use(setup)
}

fn has_version_3(setup: &Setup) -> bool {
    setup.files.iter().any(|file| declared(file) >= Some(3))
}
