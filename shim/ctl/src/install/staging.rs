//! Changes to files, kept in memory until every one of them is known to be possible.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gpushim_host::log::PassOver;

use super::change::Change;
use super::content::{Content, text_of, with_text};
use super::disk;
use super::edit::Edit;
use crate::caller::is_root;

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

    /// The text that the file at `path`, or the target of a link there, will have.
    pub fn read_text(&self, path: &Path) -> Result<Option<String>> {
        match self.read(&disk::resolve(path))? {
            Some(Content::File { text, .. }) => Ok(Some(text)),
            Some(Content::Link(target)) => bail!(
                "{} is a link to {}, which is missing; create that file, or remove the link",
                path.display(),
                target.display()
            ),
            None => Ok(None),
        }
    }

    /// If the file at `path` is about to be removed, leaves `text` in it instead.
    pub fn keep(&mut self, path: &Path, text: &str) {
        if path.exists()
            && let Some(content @ None) = self.0.get_mut(&disk::resolve(path))
        {
            *content = Some(with_text(None, text.into()));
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

    /// Writes every change. After a failure it puts back the files that it has changed, because an
    /// engine may not start with only some of the changes.
    pub fn write(&self) -> Result<()> {
        let mut written = Vec::new();
        let outcome = self.0.iter().try_for_each(|(path, content)| {
            let before = disk::read(path)?;
            if before != *content {
                write(path, content.as_ref())?;
                written.push((path, before));
            }
            Ok(())
        });
        if outcome.is_err() {
            for (path, before) in written.into_iter().rev() {
                write(path, before.as_ref()).pass_over("cannot put a file back");
            }
        }
        outcome
    }
}

fn write(path: &Path, content: Option<&Content>) -> Result<()> {
    let outcome = disk::write(path, content);
    let is_denied = outcome.as_ref().is_err_and(|e| e.kind() == ErrorKind::PermissionDenied);
    let advice = if is_denied && !is_root() { " (try sudo)" } else { "" };
    outcome.with_context(|| format!("cannot write {}{advice}", path.display()))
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
