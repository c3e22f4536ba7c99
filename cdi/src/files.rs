//! Reading a file within a limit, and replacing one in a single step.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::listing::list_below;

const DRAFT_PREFIX: &str = ".gpushim-draft-";

/// Reads a regular file of at most `limit` bytes. A FIFO is refused, and never waited for.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    read_in(AT_FDCWD, path, limit)
}

/// As `read`, in an open folder.
pub(crate) fn read_in(dir: BorrowedFd, name: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = File::from(openat(dir, name, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", limit >> 20)));
    }
    let mut bytes = vec![0; metadata.len() as usize];
    (&file).read_exact(&mut bytes)?;
    Ok(bytes)
}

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

    /// With this mode, and on the disk before it takes its name: for a file that outlives a crash.
    pub fn durable(self, mode: u32) -> Self {
        Self { mode, durable: true, ..self }
    }

    pub fn same_as(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        let owner = Some((metadata.uid(), metadata.gid()));
        Ok(Self { mode: metadata.mode() & 0o777, owner, durable: false })
    }
}

/// A name for what is about to be renamed into place. It is random, as process IDs repeat across
/// the namespaces that can share one folder.
pub fn draft_name() -> String {
    format!("{DRAFT_PREFIX}{:016x}", RandomState::new().hash_one(0))
}

/// Removes the drafts in `dir` whose writers were killed. A live writer holds a lock on its own.
pub fn sweep(dir: impl AsFd) {
    sweep_below(dir.as_fd(), ".".as_ref());
}

/// As `sweep`, by path.
pub fn sweep_at(dir: &Path) {
    sweep_below(AT_FDCWD, dir);
}

fn sweep_below(dir: BorrowedFd, path: &Path) {
    const MAX_ENTRIES: usize = 10_000;
    let flags = OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    for entry in list_below(dir, path, MAX_ENTRIES).unwrap_or_default() {
        if entry.is_regular
            && entry.name.as_bytes().starts_with(DRAFT_PREFIX.as_bytes())
            && let path = path.join(entry.name)
            && let Ok(draft) = openat(dir, &path, flags, Mode::empty()).map(File::from)
            && draft.try_lock().is_ok()
        {
            let _ = unlinkat(dir, &path, UnlinkatFlags::NoRemoveDir);
        }
    }
}

/// Writes `path` by rename, so that a reader sees the old content or the new.
pub fn replace(path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
    replace_with_parts(path, &[bytes], access)
}

pub(crate) fn replace_with_parts(path: &Path, parts: &[&[u8]], access: Access) -> io::Result<()> {
    replace_at(AT_FDCWD, path, parts, access)
}

/// As `replace`, in an open folder. A link at `name` is replaced, never followed.
pub fn replace_in(dir: impl AsFd, name: &OsStr, bytes: &[u8], access: Access) -> io::Result<()> {
    replace_at(dir.as_fd(), name.as_ref(), &[bytes], access)
}

fn replace_at(dir: BorrowedFd, path: &Path, parts: &[&[u8]], access: Access) -> io::Result<()> {
    // A sweep can take a draft in the moment before it is locked.
    let mut attempts = std::iter::repeat_with(|| write_by_draft(dir, path, parts, access)).take(4);
    let is_swept = |outcome: &io::Result<()>| {
        outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    attempts.find(|outcome| !is_swept(outcome)).unwrap_or(Err(Errno::ENOENT.into()))
}

fn write_by_draft(dir: BorrowedFd, path: &Path, parts: &[&[u8]], access: Access) -> io::Result<()> {
    let draft = path.with_file_name(draft_name());
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let mut file = File::from(openat(dir, &draft, flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
    let mut publish = || {
        let _ = file.try_lock();
        parts.iter().try_for_each(|part| file.write_all(part))?;
        if let Some((uid, gid)) = access.owner {
            // Only root can give a file away; anyone else's copy is theirs.
            let _ = fchown(&file, Some(uid), Some(gid));
        }
        file.set_permissions(Permissions::from_mode(access.mode))?;
        if access.durable {
            file.sync_all()?;
        }
        Ok(renameat(dir, &draft, dir, path)?)
    };
    publish().inspect_err(|_| {
        let _ = unlinkat(dir, &draft, UnlinkatFlags::NoRemoveDir);
    })
}
