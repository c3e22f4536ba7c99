//! File locks with a timeout.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// Takes the lock at `path`. It is held until the returned file is dropped or the process dies.
pub fn lock(path: &Path, timeout: Duration) -> Result<File> {
    lock_file(open(path).with_context(|| cannot_lock(path))?, path, timeout)
}

/// Like `lock`, for a file or a directory that is already open.
pub fn lock_file(file: File, path: &Path, timeout: Duration) -> Result<File> {
    if file.try_lock().is_ok() {
        return Ok(file);
    }
    tracing::debug!("waiting for the lock {}", path.display());
    // `flock` has no timeout, so another thread does the waiting.
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(file.lock().map(|()| file)));
    let locked = receiver.recv_timeout(timeout).with_context(|| {
        format!("another gpushim has held {} for {} s", path.display(), timeout.as_secs())
    })?;
    locked.with_context(|| cannot_lock(path))
}

fn cannot_lock(path: &Path) -> String {
    format!("cannot lock {}", path.display())
}

/// Locks one byte of `path`, so that one file can serve as many locks and none has to be removed.
/// Returns `None` if another process still holds that byte at `deadline`.
pub fn lock_byte(path: &Path, offset: i64, deadline: Instant) -> Result<Option<File>> {
    let context = || cannot_lock(path);
    let file = open(path).with_context(context)?;
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    };
    loop {
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&range)) {
            Ok(_) => return Ok(Some(file)),
            Err(Errno::EAGAIN) if Instant::now() >= deadline => return Ok(None),
            Err(Errno::EAGAIN) => thread::sleep(Duration::from_millis(2)),
            Err(error) => return Err(io::Error::from(error)).with_context(context),
        }
    }
}

/// Anyone who can read a file can lock it, and so hold up its other users.
fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(path)
}
