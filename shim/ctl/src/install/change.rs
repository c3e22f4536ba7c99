//! Changes to files, held in memory until all of them are known to be possible.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::files::{self, Access};
use serde::{Deserialize, Serialize};

use super::registration::Registration;
use super::settings::Setting;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    File { text: String, mode: u32 },
    Link(PathBuf),
}

impl State {
    pub fn into_text(self) -> String {
        match self {
            Self::File { text, .. } => text,
            Self::Link(target) => format!("a link to {}\n", target.display()),
        }
    }
}

pub enum Change {
    /// These settings, in a file that keeps the rest.
    Settings(PathBuf, Registration, Vec<Setting>),
    /// The file's own text, and a block of our lines to follow it.
    Block(PathBuf, String, String),
    /// `None` removes it.
    Whole(PathBuf, Option<State>),
}

/// What each path is to become. `None` is nothing.
#[derive(Clone, Default)]
pub struct Files(BTreeMap<PathBuf, Option<State>>);

impl Files {
    pub fn read(&self, path: &Path) -> Result<Option<State>> {
        self.0.get(path).cloned().map_or_else(|| on_disk(path), Ok)
    }

    pub fn set(&mut self, path: &Path, state: Option<State>) {
        self.0.insert(path.into(), state);
    }

    /// Each path that would change, and how.
    pub fn diffs(&self) -> Result<Vec<(PathBuf, String)>> {
        let mut diffs = Vec::new();
        for (path, after) in &self.0 {
            let before = on_disk(path)?;
            if before == *after {
                continue;
            }
            let label = |state: &Option<State>| match state {
                Some(State::File { mode, .. }) => format!("{}\tmode {mode:o}", path.display()),
                Some(State::Link(_)) => path.display().to_string(),
                None => "/dev/null".into(),
            };
            let header = format!("--- {}\n+++ {}\n", label(&before), label(after));
            let [old, new] = [before, after.clone()]
                .map(|state| state.map(State::into_text).unwrap_or_default());
            let patch = diffy::create_patch(&old, &new).to_string();
            diffs.push((path.clone(), header + patch.splitn(3, '\n').nth(2).unwrap_or_default()));
        }
        Ok(diffs)
    }

    pub fn write(&self) -> Result<()> {
        for (path, state) in &self.0 {
            if on_disk(path)? != *state {
                write(path, state.as_ref())
                    .with_context(|| format!("cannot write {} (try sudo)", path.display()))?;
            }
        }
        Ok(())
    }
}

/// A configuration file is often a link into a managed tree, which must stay one.
pub fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

fn on_disk(path: &Path) -> Result<Option<State>> {
    let read = || match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Ok(found) if found.is_symlink() => Ok(Some(State::Link(path.read_link()?))),
        found => {
            let text =
                String::from_utf8(files::read(path, 16 << 20)?).context("it is not UTF-8 text")?;
            anyhow::Ok(Some(State::File { text, mode: found?.mode() & 0o777 }))
        }
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn write(path: &Path, state: Option<&State>) -> std::io::Result<()> {
    let Some(state) = state else { return fs::remove_file(path) };
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match state {
        State::File { text, mode } => {
            let access = Access::same_as(path).unwrap_or(Access::PUBLIC);
            files::replace(path, text.as_bytes(), access.durable(*mode))
        }
        State::Link(target) => {
            let draft = path.with_file_name(files::draft_name());
            symlink(target, &draft).and_then(|()| fs::rename(draft, path))
        }
    }
}
