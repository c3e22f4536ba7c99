//! The caller's receipts on disk, one for each engine and configuration path.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result};
use gpushim_core::wire::hash::stable_hash;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;
use gpushim_host::system::trust;

use super::content::Content;
use super::disk;
use super::engine::Engine;
use super::receipt::Receipt;
use crate::caller::{is_root, xdg_dir};

/// The context of the error for a receipt that cannot be read.
#[derive(Debug)]
pub struct Unreadable(pub PathBuf);

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot read the receipt {} (remove it to go on without it)", self.0.display())
    }
}

fn dir() -> Result<PathBuf> {
    let state =
        if is_root() { "/var/lib".into() } else { xdg_dir("XDG_STATE_HOME", ".local/state")? };
    Ok(state.join("gpushim"))
}

fn path_for(engine: Engine, config: &Path) -> Result<PathBuf> {
    Ok(dir()?.join(format!("{engine}-{}.json", stable_hash(config.as_os_str().as_bytes()))))
}

fn read(path: &Path) -> Result<Receipt> {
    // A receipt says which files `uninstall` overwrites, and with what.
    let read = || Receipt::parse(&trust::check(path).and_then(|()| fs::read(path))?);
    read().with_context(|| Unreadable(path.into()))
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
