//! The changes that a planner can ask for.

use std::path::{Path, PathBuf};

use super::content::Content;
use super::key::Setting;
use super::registration::Registration;

pub enum Change {
    /// Sets keys in a JSON or TOML file, and keeps the rest of it.
    Settings { path: PathBuf, registration: Registration, settings: Vec<Setting> },
    /// Writes `text`, followed by `lines` in a marked block.
    Block { path: PathBuf, text: String, lines: String },
    /// Replaces the whole file, or removes it if `content` is `None`.
    Replace { path: PathBuf, content: Option<Content> },
}

impl Change {
    pub fn path(&self) -> &Path {
        match self {
            Self::Settings { path, .. } | Self::Block { path, .. } | Self::Replace { path, .. } => {
                path
            }
        }
    }
}
