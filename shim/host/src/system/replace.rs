//! Replacing a file atomically, and removing the temporary files of writers that were killed.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink};
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tempfile::Builder;

use super::files::discard;
use crate::log::PassOver;

/// Earlier releases used this prefix too, so `sweep` also removes what they left.
const TEMPORARY_PREFIX: &str = ".gpushim-draft-";

/// The mode and owner of a file that is written.
#[derive(Clone, Copy)]
pub struct Access {
    mode: u32,
    owner: Option<(u32, u32)>,
    durable: bool,
}

impl Access {
    pub const PRIVATE: Self = Self { mode: 0o600, owner: None, durable: false };
    pub const PUBLIC: Self = Self { mode: 0o644, owner: None, durable: false };

    pub fn same_as(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        let owner = Some((metadata.uid(), metadata.gid()));
        Ok(Self { mode: metadata.mode() & 0o777, owner, durable: false })
    }

    /// Has the content and the rename flushed to disk, so that they survive a power cut.
    pub fn flushed(self) -> Self {
        Self { durable: true, ..self }
    }

    /// Like `flushed`, and sets the mode.
    pub fn durable(self, mode: u32) -> Self {
        Self { mode, ..self.flushed() }
    }
}

/// Names temporary files so that `sweep` recognizes them.
pub fn temporary_files() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(TEMPORARY_PREFIX);
    builder
}

/// Writes `path` by renaming a temporary file, so that a reader sees either the old content or the
/// new. A symbolic link at `path` is replaced, and never followed.
pub fn replace(path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
    replace_after(path, bytes, access, |_| Ok(()))
}

/// Makes `link` a symbolic link to `target`, with no instant at which the path is missing.
pub fn replace_link(link: &Path, target: &Path) -> io::Result<()> {
    let temporary =
        temporary_files().make_in(link.with_file_name(""), |path| symlink(target, path))?;
    Ok(temporary.persist(link)?)
}

/// Like `replace`, and the new file has the old one's modification time. An engine that compares a layer
/// with its image then sees no change in a file that has got its content back.
pub fn replace_keeping_time(path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
    let time = path.symlink_metadata().and_then(|old| old.modified()).ok();
    replace_after(path, bytes, access, |new| {
        time.map_or(Ok(()), |time| {
            OpenOptions::new()
                .read(true)
                .custom_flags(O_NOFOLLOW | O_NONBLOCK)
                .open(new)?
                .set_modified(time)
        })
    })
}

/// Like `replace`, and calls `prepare` with the finished temporary file just before the rename.
pub fn replace_after<T>(
    path: &Path,
    bytes: &[u8],
    access: Access,
    prepare: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<T> {
    // Another process's `sweep` can remove the temporary file in the instant before it is locked.
    for _ in 0..3 {
        match write_and_rename(path, bytes, access, &prepare) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome,
        }
    }
    write_and_rename(path, bytes, access, &prepare)
}

fn write_and_rename<T>(
    path: &Path,
    bytes: &[u8],
    access: Access,
    prepare: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<T> {
    // Unlike `tempfile_in`, this keeps the temporary file's random name out of error messages.
    let create =
        |path: &Path| OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let temporary = temporary_files().make_in(path.with_file_name(""), create)?;
    let mut file = temporary.as_file();
    // The lock tells `sweep` that this file's writer is alive.
    file.try_lock().pass_over("cannot lock a temporary file");
    file.write_all(bytes)?;
    if let Some((uid, gid)) = access.owner {
        // Only root can give a file away. For anyone else, the new file becomes theirs.
        fchown(file, Some(uid), Some(gid)).pass_over("cannot keep the file's owner");
    }
    file.set_permissions(Permissions::from_mode(access.mode))?;
    if access.durable {
        file.sync_all()?;
    }
    let prepared = prepare(temporary.path())?;
    temporary.persist(path)?;
    if access.durable {
        // The file is in place, so this is no failure. Some filesystems cannot flush a directory.
        let dir = File::open(path.with_file_name("."));
        dir.and_then(|dir| dir.sync_all()).pass_over("cannot flush a directory");
    }
    Ok(prepared)
}

/// Removes the temporary files in `dir` whose writers were killed.
pub fn sweep(dir: &Path) {
    // The directory may be an image's, with any number of entries.
    const MAX_ENTRIES: usize = 10_000;
    let entries = fs::read_dir(dir).pass_over(dir.display()).into_iter().flatten();
    for entry in entries.take(MAX_ENTRIES).flatten() {
        let is_temporary =
            entry.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes());
        if is_temporary && entry.file_type().is_ok_and(|kind| kind.is_file()) {
            let path = entry.path();
            let file =
                OpenOptions::new().read(true).custom_flags(O_NONBLOCK | O_NOFOLLOW).open(&path);
            if file.as_ref().is_ok_and(|file| file.try_lock().is_ok()) {
                discard(&path);
            }
        }
    }
}
