//! What the engines' planners share: their options, their result, and registering a runtime.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::install::change::Change;
use crate::install::format::Format;
use crate::install::key::Setting;
use crate::install::registration::Registration;

/// What the user asked to install.
pub struct Options<'a> {
    /// The file to change, or enroot's directory.
    pub config: &'a Path,
    /// The path of the `gpushim` binary.
    pub program: &'a str,
    /// The runtime's name in the engine.
    pub name: &'a str,
    /// Whether to make it the engine's default runtime.
    pub default: bool,
}

pub struct Plan {
    pub changes: Vec<Change>,
    /// Advice to print after the install.
    pub notes: Vec<String>,
}

/// A configuration file that a planner consults and does not change.
pub struct TomlFile {
    pub path: PathBuf,
    pub document: Value,
}

impl Options<'_> {
    /// The change that applies `settings` and then registers a runtime with the keys of `entry`.
    pub fn register(
        &self,
        registration: Registration,
        entry: &Value,
        mut settings: Vec<Setting>,
    ) -> Change {
        settings.extend(registration.entry().flatten(entry));
        if self.default {
            settings.push((registration.default.clone(), self.name.into()));
        }
        Change::Settings { path: self.config.into(), registration, settings }
    }

    /// The note that tells a Kubernetes user how to select the runtime.
    pub fn runtime_class_note(&self) -> String {
        format!("Pods use it through a RuntimeClass with the handler {}.", self.name)
    }
}

impl TomlFile {
    pub fn parse(path: PathBuf, text: &str) -> Result<Self> {
        let document = Format::Toml.parse(text).with_context(|| path.display().to_string())?;
        Ok(Self { path, document })
    }
}
