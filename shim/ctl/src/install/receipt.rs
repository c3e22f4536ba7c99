//! What an install changed, so that it can be undone to the byte.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpushim::state::name_for;
use gpushim::sys::names_in;
use serde::{Deserialize, Serialize};

use super::change::{self, Change, Files, State};
use super::registration::Registration;
use super::{Engine, Setup, block, is_root, user_dir};

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    format: u32,
    pub engine: Engine,
    pub config: PathBuf,
    program: PathBuf,
    /// The options that would install the same again.
    pub options: String,
    entries: Vec<Entry>,
    /// Deepest first.
    made_dirs: Vec<PathBuf>,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    path: PathBuf,
    before: Option<State>,
    after: Option<State>,
    /// Set for a file of settings.
    registration: Option<Registration>,
}

fn dir() -> Result<PathBuf> {
    let state =
        if is_root() { "/var/lib".into() } else { user_dir("XDG_STATE_HOME", ".local/state")? };
    Ok(state.join("gpushim"))
}

fn path_for(engine: Engine, config: &Path) -> Result<PathBuf> {
    Ok(dir()?.join(format!("{}-{}.json", engine.name(), name_for(config.as_os_str().as_bytes()))))
}

impl Receipt {
    /// Makes `changes` in `files`.
    pub(super) fn new(
        engine: Engine,
        setup: &Setup,
        changes: Vec<Change>,
        earlier: Option<&Self>,
    ) -> Result<(Self, Files)> {
        let (config, mut files) = (setup.config.to_owned(), setup.files.clone());
        let mut made_dirs = earlier.map(|earlier| earlier.made_dirs.clone()).unwrap_or_default();
        let mut entries = Vec::new();
        for change in changes {
            let entry = Entry::new(change, &files)?;
            files.set(&entry.path, entry.after.clone());
            made_dirs.extend(
                entry.path.ancestors().skip(1).filter(|dir| !dir.exists()).map(PathBuf::from),
            );
            entries.push(entry);
        }
        made_dirs.sort_by(|a, b| b.cmp(a));
        made_dirs.dedup();
        let options =
            format!("--name {}{}", setup.name, if setup.default { " --default" } else { "" });
        Ok((
            Self {
                format: FORMAT,
                engine,
                config,
                program: setup.program.into(),
                options,
                entries,
                made_dirs,
            },
            files,
        ))
    }

    pub fn all() -> Result<Vec<Result<Self>>> {
        let dir = dir()?;
        let names = names_in(&dir).into_iter().filter(|name| name.ends_with(".json"));
        Ok(names.map(|name| Self::read(&dir.join(name))).collect())
    }

    pub(super) fn find(engine: Engine, config: &Path) -> Result<Option<Self>> {
        let path = path_for(engine, config)?;
        path.exists().then(|| Self::read(&path)).transpose()
    }

    fn read(path: &Path) -> Result<Self> {
        let read = || {
            let receipt: Self = serde_json::from_slice(&fs::read(path)?)?;
            ensure!(receipt.format == FORMAT, "it is from a newer gpushim");
            Ok(receipt)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn path(&self) -> Result<PathBuf> {
        path_for(self.engine, &self.config)
    }

    /// Private, as an engine's file can hold a registry's password.
    pub(super) fn save(&self) -> Result<()> {
        let (path, text) = (self.path()?, serde_json::to_string_pretty(self)?);
        change::write(&path, Some(&State::File { text, mode: 0o600 }))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn remove(&self) -> Result<()> {
        fs::remove_file(self.path()?)?;
        // Each goes only if it is empty.
        self.made_dirs.iter().chain([&dir()?]).for_each(|dir| drop(fs::remove_dir(dir)));
        Ok(())
    }

    pub(super) fn undo(&self, files: &mut Files) -> Result<()> {
        for entry in &self.entries {
            let undone = entry.undo(files.read(&entry.path)?);
            files.set(
                &entry.path,
                undone.with_context(|| format!("{} is left as it is", entry.path.display()))?,
            );
        }
        Ok(())
    }

    /// Why the install no longer works, if it does not.
    pub fn lapse(&self) -> Option<String> {
        let of_entry = |entry: &Entry| {
            let now = Files::default().read(&entry.path).ok().flatten();
            let how = match (&entry.registration, &now, &entry.after) {
                (Some(registration), ..) => {
                    registration.lapse(&text_of(&now), &text_of(&entry.after))?
                }
                _ if block::is_in(&text_of(&entry.after)) => {
                    (!block::is_in(&text_of(&now))).then_some("has lost gpushim's lines")?
                }
                // A package's upgrade puts a stock hook's mode back.
                (_, Some(State::File { mode, .. }), Some(State::File { mode: ours, .. })) => {
                    (mode & 0o100 != ours & 0o100).then_some("has had its mode changed")?
                }
                (_, None, Some(State::File { mode, .. })) => {
                    (mode & 0o100 != 0).then_some("is gone")?
                }
                _ => (now != entry.after).then_some("has been replaced")?,
            };
            Some(format!("{} {how}", entry.path.display()))
        };
        let gone = (!self.program.exists()).then(|| format!("{} is gone", self.program.display()));
        gone.or_else(|| self.entries.iter().find_map(of_entry))
    }
}

impl Entry {
    fn new(change: Change, files: &Files) -> Result<Self> {
        let path = match &change {
            Change::Settings(path, ..) | Change::Block(path, ..) => change::resolve(path),
            Change::Whole(path, _) => path.clone(),
        };
        let before = files.read(&path)?;
        let (after, registration) = match change {
            Change::Whole(_, state) => (state, None),
            Change::Block(_, text, lines) => {
                (Some(with_text(&before, block::append(&text, &lines))), None)
            }
            Change::Settings(_, registration, settings) => {
                let text = registration.format.edit(&text_of(&before), &settings);
                let text = text.with_context(|| format!("{} is left as it is", path.display()))?;
                (Some(with_text(&before, text)), Some(registration))
            }
        };
        Ok(Self { path, before, after, registration })
    }

    /// What `now` would be without our change. What others have changed since stays.
    fn undo(&self, now: Option<State>) -> Result<Option<State>> {
        if now == self.after {
            return Ok(self.before.clone());
        }
        let Some(State::File { text, mode }) = &now else { return Ok(now) };
        let (before, after) = (text_of(&self.before), text_of(&self.after));
        Ok(match (&self.registration, &self.before, &self.after) {
            (Some(registration), ..) => {
                Some(with_text(&now, registration.withdraw(text, &before, &after)?))
            }
            _ if block::is_in(&after) => Some(with_text(&now, block::remove(text))),
            // A program of our own, which would fail once gpushim is gone.
            (_, None, Some(State::File { .. })) => None,
            (_, Some(State::File { mode: old, .. }), Some(State::File { mode: ours, .. }))
                if ours == mode =>
            {
                Some(State::File { text: text.clone(), mode: *old })
            }
            _ => now,
        })
    }
}

fn text_of(state: &Option<State>) -> String {
    state.clone().map(State::into_text).unwrap_or_default()
}

fn with_text(state: &Option<State>, text: String) -> State {
    State::File {
        text,
        mode: if let Some(State::File { mode, .. }) = state { *mode } else { 0o644 },
    }
}
