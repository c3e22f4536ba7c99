//! What an install changed, so that it can be undone to the byte.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use gpushim::node::names_in;
use gpushim::state::name_for;
use serde::{Deserialize, Serialize};

use super::change::{self, Change, Files, State};
use super::settings::{Format, Key};
use super::{Engine, is_root, user_dir};

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    format: u32,
    pub engine: Engine,
    pub config: PathBuf,
    entries: Vec<Entry>,
    /// Deepest first.
    made_dirs: Vec<PathBuf>,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    path: PathBuf,
    before: Option<State>,
    after: Option<State>,
    /// The keys that were set, in a file of settings.
    keys: Option<(Format, Vec<Key>)>,
}

fn dir() -> Result<PathBuf> {
    let state =
        if is_root() { "/var/lib".into() } else { user_dir("XDG_STATE_HOME", ".local/state")? };
    Ok(state.join("gpushim"))
}

impl Receipt {
    /// Makes `changes` in `files`.
    pub(super) fn new(
        engine: Engine,
        config: PathBuf,
        changes: Vec<Change>,
        files: &mut Files,
    ) -> Result<Self> {
        let mut made_dirs =
            Self::find(engine, &config)?.map(|earlier| earlier.made_dirs).unwrap_or_default();
        let mut entries = Vec::new();
        for change in changes {
            let entry = Entry::new(change, files)?;
            files.set(&entry.path, entry.after.clone());
            made_dirs.extend(
                entry.path.ancestors().skip(1).filter(|dir| !dir.exists()).map(PathBuf::from),
            );
            entries.push(entry);
        }
        made_dirs.sort_by(|a, b| b.cmp(a));
        made_dirs.dedup();
        Ok(Self { format: FORMAT, engine, config, entries, made_dirs })
    }

    pub fn all() -> Result<Vec<Self>> {
        let dir = dir()?;
        let read = |path: &Path| {
            let receipt: Self = serde_json::from_slice(&fs::read(path)?)?;
            ensure!(receipt.format == FORMAT, "it is from a newer gpushim");
            Ok(receipt)
        };
        let paths = names_in(&dir)
            .into_iter()
            .filter(|name| name.ends_with(".json"))
            .map(|name| dir.join(name));
        paths
            .map(|path| read(&path).with_context(|| format!("cannot read {}", path.display())))
            .collect()
    }

    pub(super) fn find(engine: Engine, config: &Path) -> Result<Option<Self>> {
        Ok(Self::all()?
            .into_iter()
            .find(|receipt| receipt.engine == engine && receipt.config == config))
    }

    fn path(&self) -> Result<PathBuf> {
        let config = name_for(self.config.as_os_str().as_bytes());
        Ok(dir()?.join(format!("{}-{config}.json", self.engine.name())))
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

    /// The files that no longer hold what was installed.
    pub fn lapsed(&self) -> Vec<&Path> {
        let holds = |entry: &Entry| match (
            Files::default().read(&entry.path).ok(),
            &entry.after,
            &entry.keys,
        ) {
            (Some(Some(now)), Some(after), Some((format, keys))) => {
                let [now, after] = [now, after.clone()]
                    .map(|state| format.parse(&state.into_text()).unwrap_or_default());
                keys.iter().all(|key| key.get(&now) == key.get(&after))
            }
            // A package's upgrade puts a stock hook's mode back.
            (
                Some(Some(State::File { mode, .. })),
                Some(State::File { mode: installed, .. }),
                None,
            ) => mode & 0o100 == installed & 0o100,
            (now, after, _) => now.as_ref() == Some(after),
        };
        self.entries.iter().filter(|entry| !holds(entry)).map(|entry| &*entry.path).collect()
    }
}

impl Entry {
    fn new(change: Change, files: &Files) -> Result<Self> {
        let path = match &change {
            Change::Settings(path, ..) | Change::Text(path, _) => change::resolve(path),
            Change::Whole(path, _) => path.clone(),
        };
        let before = files.read(&path)?;
        let (after, keys) = match change {
            Change::Whole(_, state) => (state, None),
            Change::Text(_, text) => (Some(with_text(&before, text)), None),
            Change::Settings(_, format, settings) => {
                let text = format
                    .edit(&text_of(&before), &settings)
                    .with_context(|| format!("{} is left as it is", path.display()))?;
                (
                    Some(with_text(&before, text)),
                    Some((format, settings.into_iter().map(|(key, _)| key).collect())),
                )
            }
        };
        Ok(Self { path, before, after, keys })
    }

    /// What `now` would be without our change. What others have changed since stays.
    fn undo(&self, now: Option<State>) -> Result<Option<State>> {
        if now == self.after {
            return Ok(self.before.clone());
        }
        let Some(State::File { text, mode }) = &now else { return Ok(now) };
        let (before, after) = (text_of(&self.before), text_of(&self.after));
        let text = match &self.keys {
            _ if now == self.before => return Ok(now),
            Some((format, keys)) => format.restore(text, keys, &before, &after)?,
            None if matches!(self.after, None | Some(State::Link(_))) => return Ok(now),
            None => diffy::merge(&after, text, &before).map_err(|_| {
                anyhow!("gpushim's lines in it have been edited; put them back, or remove them all")
            })?,
        };
        let mode = match (&self.before, &self.after) {
            (Some(State::File { mode: old, .. }), Some(State::File { mode: ours, .. }))
                if ours == mode =>
            {
                *old
            }
            _ => *mode,
        };
        Ok(Some(State::File { text, mode }))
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
