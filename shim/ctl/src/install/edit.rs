//! One file's contents before and after an install, and how to undo the difference. No I/O.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::block;
use super::change::Change;
use super::content::{Content, text_of, with_text};
use super::registration::Registration;

/// Receipts store this type. `None` stands for a file that does not exist.
#[derive(Deserialize, Serialize)]
pub struct Edit {
    pub path: PathBuf,
    pub before: Option<Content>,
    pub after: Option<Content>,
    /// The runtime that was added, if the file is JSON or TOML.
    pub registration: Option<Registration>,
}

impl Edit {
    /// Applies `change` to the file at `path`, which contains `before`.
    pub fn new(path: &Path, before: Option<Content>, change: Change) -> Result<Self> {
        let (after, registration) = match change {
            Change::Replace { content, .. } => (content, None),
            Change::Block { text, lines, .. } => {
                (Some(with_text(before.as_ref(), block::append(&text, &lines))), None)
            }
            Change::Settings { registration, settings, .. } => {
                let text = registration
                    .format
                    .edit(&text_of(before.as_ref()), &settings)
                    .with_context(|| format!("{} is left as it is", path.display()))?;
                (Some(with_text(before.as_ref(), text)), Some(registration))
            }
        };
        Ok(Self { path: path.into(), before, after, registration })
    }

    /// Takes this edit out of the file's `current` contents, and keeps changes that others made.
    pub fn undo(&self, current: Option<Content>) -> Result<Option<Content>> {
        if current == self.after {
            return Ok(self.before.clone());
        }
        let Some(Content::File { text, mode }) = &current else { return Ok(current) };
        let (before, after) = (text_of(self.before.as_ref()), text_of(self.after.as_ref()));
        if let Some(registration) = &self.registration {
            let text = registration.remove(text, &before, &after)?;
            return Ok(Some(Content::File { text, mode: *mode }));
        }
        if block::is_in(&after) {
            return Ok(Some(Content::File { text: block::remove(text), mode: *mode }));
        }
        Ok(match (&self.before, &self.after) {
            // The install created this hook. Edited or not, it would fail once gpushim is gone.
            (None, Some(Content::File { .. })) => None,
            // The install changed only the mode, so the new text stays and the old mode returns.
            (
                Some(Content::File { mode: old, .. }),
                Some(Content::File { mode: installed, .. }),
            ) if installed == mode => Some(Content::File { text: text.clone(), mode: *old }),
            _ => current,
        })
    }

    /// If the file's `current` contents break the install, says how. The result is worded to follow
    /// the file's path in a message.
    pub fn problem(&self, current: Option<&Content>) -> Option<&'static str> {
        let (text, installed_text) = (text_of(current), text_of(self.after.as_ref()));
        if let Some(registration) = &self.registration {
            return registration.problem(&text, &installed_text);
        }
        if block::is_in(&installed_text) {
            return (!block::is_in(&text)).then_some("has lost gpushim's lines");
        }
        let is_executable = |mode: &u32| mode & 0o100 != 0;
        match (current, self.after.as_ref()) {
            // Upgrading enroot's package makes its stock hooks executable again.
            (Some(Content::File { mode, .. }), Some(Content::File { mode: installed, .. })) => {
                (is_executable(mode) != is_executable(installed))
                    .then_some("has had its mode changed")
            }
            // It does no harm to remove a hook that the install had disabled.
            (None, Some(Content::File { mode, .. })) => is_executable(mode).then_some("is gone"),
            (current, installed) => (current != installed).then_some("has been replaced"),
        }
    }
}
