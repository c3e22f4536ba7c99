//! The versions of containerd's files, which decide where its runtimes are listed and which of its
//! files count.

use serde_json::Value;

use super::setup::{ConfigFile, Release, Setup};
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
    if has_version_3_runtimes(file, setup) {
        return 3;
    }
    let has_section = |version: &u64| !section(*version).get(&file.document).is_null();
    let (declared, found) = (declared(file), [3, 2].into_iter().find(has_section));
    // From release 2.3, containerd converts the version 2 section of a version 3 file too.
    let is_converted = converts_each_file(setup) && declared == Some(3);
    let version = found.filter(|_| is_converted).or(declared).or(found).or(overall(setup));
    version.unwrap_or(2).clamp(2, 3)
}

/// The version of the `section` whose runtimes containerd uses. Up to release 2.2, it converts the
/// version 2 section only if the overall version is 2, and then keeps a version 3 list of runtimes.
fn in_use(setup: &Setup) -> u64 {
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
    setup.release < Some([2, 0, 0]) && !has_version_3(setup)
}

/// From release 2.3, containerd converts each file to the latest version before it merges them.
pub fn converts_each_file(setup: &Setup) -> bool {
    setup.release >= Some([2, 3, 0])
}

/// The files that containerd imports if its main file has no `imports`.
pub fn default_imports(release: Option<Release>) -> Option<&'static str> {
    let release = release?;
    let has_default = ([2, 3, 9]..[2, 4, 0]).contains(&release) || release >= [2, 4, 4];
    has_default.then_some("/etc/containerd/conf.d/*.toml")
}

/// Whether containerd drops the other files' runtimes once `file` lists one.
pub fn would_hide_runtimes(file: &ConfigFile, setup: &Setup) -> bool {
    !converts_each_file(setup) && of_section(file, setup) > in_use(setup)
}

/// The `section` of each file whose runtimes containerd merges with those of `file`, in order.
pub fn merged_with<'a>(file: &ConfigFile, setup: &'a Setup) -> Vec<&'a Value> {
    let is_merged = |other: &&ConfigFile| other.path == file.path || !replaces_sections(setup);
    let table = |other: &'a ConfigFile| {
        let version = of_section(if converts_each_file(setup) { other } else { file }, setup);
        section(version).get(&other.document)
    };
    setup.files.iter().filter(is_merged).map(table).collect()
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
    has_version_in_use(file, setup)
}

pub fn has_version_in_use(file: &ConfigFile, setup: &Setup) -> bool {
    converts_each_file(setup) || of_section(file, setup) == in_use(setup)
}

fn has_version_3(setup: &Setup) -> bool {
    setup.files.iter().any(|file| declared(file) >= Some(3) || has_version_3_runtimes(file, setup))
}

/// containerd 2 uses a version 3 list of runtimes whatever version its file has.
fn has_version_3_runtimes(file: &ConfigFile, setup: &Setup) -> bool {
    setup.release >= Some([2, 0, 0]) && section(3).get(&file.document)["runtimes"].is_object()
}
