//! An engine's configuration as the engine will load it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::install::service::Launch;

/// A program's major, minor and patch numbers.
pub type Release = [u32; 3];

pub struct ConfigFile {
    pub path: PathBuf,
    pub document: Value,
}

#[derive(Default)]
pub struct Setup {
    /// How the daemon that reads `files` is started.
    pub launch: Launch,
    /// The files in the order in which the engine reads them, with the one to install into.
    pub files: Vec<ConfigFile>,
    /// The release of the containerd that reads `files`, if it is known.
    pub release: Option<Release>,
}

impl Setup {
    /// The index in `files` of the file to install into.
    pub fn position(&self, config: &Path) -> usize {
        self.files.iter().position(|file| file.path == config).unwrap_or_default()
    }
}

/// The strings in `array`, or none if it is not an array.
pub fn strings(array: &Value) -> impl Iterator<Item = &str> {
    array.as_array().into_iter().flatten().filter_map(Value::as_str)
}
