//! Reading and writing the files that an install changes.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};
use gpushim_host::log::PassOver;
use gpushim_host::system::files;
use gpushim_host::system::replace::{Access, replace, temporary_files};

use super::content::Content;

pub const MAX_FILE_BYTES: u64 = 16 << 20;

/// Follows the links in `path`, if it exists. A configuration file is often a link into a tree
/// that another tool manages, so an install edits the target and leaves the link in place.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = path.canonicalize().pass_over(format_args!("cannot resolve {}", path.display()));
    resolved.unwrap_or_else(|| path.into())
}

/// Removes `.` and `..` from an absolute path without looking at the disk, as Go programs do.
pub fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            cleaned.pop();
        } else {
            cleaned.push(component);
        }
    }
    cleaned
}

/// The sorted paths that match `pattern`.
pub fn glob(pattern: &Path) -> Vec<PathBuf> {
    let paths = glob::glob(&pattern.to_string_lossy()).pass_over(pattern.display());
    paths.into_iter().flatten().flatten().collect()
}

/// The sorted paths that will match `pattern` once the file `new` exists.
pub fn glob_with(pattern: &Path, new: &Path) -> Vec<PathBuf> {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let mut paths = glob(pattern);
    if Pattern::new(&pattern.to_string_lossy()).is_ok_and(|p| p.matches_path_with(new, options)) {
        paths.push(new.into());
    }
    paths.sort();
    paths.dedup();
    paths
}

/// Reads the file or the link at `path`. Returns `None` if there is neither.
pub fn read(path: &Path) -> Result<Option<Content>> {
    let read = || {
        let metadata = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            metadata => metadata?,
        };
        if metadata.is_symlink() {
            return Ok(Some(Content::Link(path.read_link()?)));
        }
        let bytes = files::read(path, MAX_FILE_BYTES)?;
        let text = String::from_utf8(bytes).context("it is not UTF-8 text; save it as UTF-8")?;
        anyhow::Ok(Some(Content::File { text, mode: metadata.mode() & 0o777 }))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Atomically replaces `path` with `content`, or removes it for `None`. A file keeps its owner.
pub fn write(path: &Path, content: Option<&Content>) -> io::Result<()> {
    let Some(content) = content else { return fs::remove_file(path) };
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match content {
        Content::File { text, mode } => {
            let access = Access::same_as(path).unwrap_or(Access::PUBLIC);
            replace(path, text.as_bytes(), access.durable(*mode))
        }
        Content::Link(target) => {
            let link = |temporary: &Path| symlink(target, temporary);
            Ok(temporary_files().make_in(path.with_file_name(""), link)?.persist(path)?)
        }
    }
}
