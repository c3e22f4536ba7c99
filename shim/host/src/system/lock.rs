//! File locks with a timeout.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

/// Takes the lock at `path`. It is held until the returned file is dropped or the process dies.
pub fn lock(path: &Path, timeout: Duration) -> Result<File> {
    let file = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .with_context(|| cannot_lock(path))?;
    lock_file(file, path, timeout)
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
