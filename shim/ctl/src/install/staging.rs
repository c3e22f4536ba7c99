//! Changes to files, kept in memory until every one of them is known to be possible.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::change::Change;
use super::content::{Content, text_of};
use super::disk;
use super::edit::Edit;

/// What each path will contain. `None` means that the path will be removed.
#[derive(Default)]
pub struct Staging(BTreeMap<PathBuf, Option<Content>>);

impl Staging {
    /// What `path` will contain once the staged changes are written.
    pub fn read(&self, path: &Path) -> Result<Option<Content>> {
        match self.0.get(path) {
            Some(content) => Ok(content.clone()),
            None => disk::read(path),
        }
    }

    /// Stages `change`, and returns the edit by which it can be undone.
    pub fn apply(&mut self, change: Change) -> Result<Edit> {
        let path = match &change {
            Change::Settings { .. } | Change::Block { .. } => disk::resolve(change.path()),
            Change::Replace { .. } => change.path().to_owned(),
        };
        let edit = Edit::new(&path, self.read(&path)?, change)?;
        self.0.insert(path, edit.after.clone());
        Ok(edit)
    }

    /// Stages the undoing of an earlier install's `edits`.
    pub fn undo(&mut self, edits: &[Edit]) -> Result<()> {
        for edit in edits {
            let undone = edit
                .undo(self.read(&edit.path)?)
                .with_context(|| format!("{} is left as it is", edit.path.display()))?;
            self.0.insert(edit.path.clone(), undone);
        }
        Ok(())
    }

    /// Each path that would change, with a unified diff.
    pub fn diffs(&self) -> Result<Vec<(PathBuf, String)>> {
        let mut diffs = Vec::new();
        for (path, after) in &self.0 {
            let before = disk::read(path)?;
            if before != *after {
                diffs.push((path.clone(), diff(path, before.as_ref(), after.as_ref())));
            }
        }
        Ok(diffs)
    }

    pub fn write(&self) -> Result<()> {
        for (path, content) in &self.0 {
            if disk::read(path)? != *content {
                disk::write(path, content.as_ref())
                    .with_context(|| format!("cannot write {} (try sudo)", path.display()))?;
            }
        }
        Ok(())
    }
}

fn diff(path: &Path, before: Option<&Content>, after: Option<&Content>) -> String {
    let label = |content: Option<&Content>| match content {
        Some(Content::File { mode, .. }) => format!("{}\tmode {mode:o}", path.display()),
        Some(Content::Link(_)) => path.display().to_string(),
        None => "/dev/null".into(),
    };
    let patch = diffy::create_patch(&text_of(before), &text_of(after)).to_string();
    // diffy's two header lines cannot show a mode, which is all that changes in an enroot hook.
    let hunks = patch.splitn(3, '\n').nth(2).unwrap_or_default();
    format!("--- {}\n+++ {}\n{hunks}", label(before), label(after))
}
