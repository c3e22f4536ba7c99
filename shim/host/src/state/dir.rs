//! Choosing the caller's state directory.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::unistd::{AccessFlags, access, geteuid};

use crate::system::files::create_dir;
use crate::system::privileges::outer_uid;

/// Root's state directory. Any user may read the inventory in it.
pub const HOST_DIR: &str = "/run/gpushim";

/// The caller's state directory. Root's may not exist yet.
pub fn dir() -> Result<PathBuf> {
    let is_writable = |dir: &Path| access(dir, AccessFlags::W_OK).is_ok();
    // A rootless engine starts gpushim as root of a user namespace, which may have a private /run.
    if geteuid().is_root() && outer_uid().is_root() && is_writable("/run".as_ref()) {
        return Ok(HOST_DIR.into());
    }
    let runtime_dir = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let parent = runtime_dir.filter(|dir| dir.is_absolute() && is_writable(dir));
    let dir = parent.unwrap_or_else(|| "/tmp".into()).join(format!("gpushim-{}", outer_uid()));
    create_dir(&dir, 0o700)?;
    // Anyone can create a directory in /tmp, and the files in this one decide what is mounted.
    let metadata = dir.symlink_metadata()?;
    ensure!(
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o22 == 0,
        "{} is not this user's private directory; remove it, or set XDG_RUNTIME_DIR",
        dir.display()
    );
    Ok(dir)
}
