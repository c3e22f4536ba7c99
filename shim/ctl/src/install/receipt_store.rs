//! The caller's receipts on disk, one for each engine and configuration path, and whether the files
//! that they describe are still in place.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_core::wire::hash::stable_hash;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;

use super::content::Content;
use super::disk;
use super::engine::Engine;
use super::receipt::Receipt;
use crate::caller::{is_root, xdg_dir};

fn dir() -> Result<PathBuf> {
    let state =
        if is_root() { "/var/lib".into() } else { xdg_dir("XDG_STATE_HOME", ".local/state")? };
    Ok(state.join("gpushim"))
}

fn path_for(engine: Engine, config: &Path) -> Result<PathBuf> {
    Ok(dir()?.join(format!("{engine}-{}.json", stable_hash(config.as_os_str().as_bytes()))))
}

fn read(path: &Path) -> Result<Receipt> {
    let read = || Receipt::parse(&fs::read(path)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads every receipt. Each has a separate result, so a damaged one does not hide the others.
pub fn all() -> Result<Vec<Result<Receipt>>> {
    let dir = dir()?;
    let names = names_in(&dir).into_iter().filter(|name| name.ends_with(".json"));
    Ok(names.map(|name| read(&dir.join(name))).collect())
}

pub(super) fn find(engine: Engine, config: &Path) -> Result<Option<Receipt>> {
    let path = path_for(engine, config)?;
    if path.exists() { read(&path).map(Some) } else { Ok(None) }
}

pub(super) fn save(receipt: &Receipt) -> Result<()> {
    let path = path_for(receipt.engine, &receipt.config)?;
    // A receipt is private because it copies an engine's file, which can contain a password.
    let content = Content::File { text: serde_json::to_string_pretty(receipt)?, mode: 0o600 };
    disk::write(&path, Some(&content)).with_context(|| format!("cannot write {}", path.display()))
}

/// Removes the receipt, and the directories that its install created if they are now empty.
pub(super) fn remove(receipt: &Receipt) -> Result<()> {
    fs::remove_file(path_for(receipt.engine, &receipt.config)?)?;
    for dir in receipt.made_dirs.iter().chain([&dir()?]) {
        fs::remove_dir(dir).pass_over(format_args!("cannot remove {}", dir.display()));
    }
    Ok(())
}

/// Compares a receipt with the host. If the install no longer works, says why.
pub fn problem(receipt: &Receipt) -> Option<String> {
    if !receipt.program.exists() {
        return Some(format!("{} is gone", receipt.program.display()));
    }
    receipt.edits.iter().find_map(|edit| {
        let current = disk::read(&edit.path).pass_over("cannot check an installed file").flatten();
        let problem = edit.problem(current.as_ref())?;
        Some(format!("{} {problem}", edit.path.display()))
    })
}
