//! Where we keep what must outlive one call, and the locks on it.

use std::fs::{DirBuilder, File, OpenOptions};
use std::hash::Hasher;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use fnv::FnvHasher;
use nix::unistd::{AccessFlags, access, geteuid};

use crate::sys::in_user_namespace;

/// The node's own state. Anyone may read the inventory in it.
pub const NODE_DIR: &str = "/run/gpushim";

/// This caller's folder, which need not exist yet.
pub fn dir() -> Result<PathBuf> {
    // Not the user ID alone: a rootless engine starts us as root of a user namespace, and may have
    // given that a /run of its own.
    let is_hosts_root = || !in_user_namespace() || outer_uid() == "0";
    if geteuid().is_root() && access("/run", AccessFlags::W_OK).is_ok() && is_hosts_root() {
        return Ok(NODE_DIR.into());
    }
    let runtime_dir = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let usable = |dir: &PathBuf| dir.is_absolute() && access(dir, AccessFlags::W_OK).is_ok();
    let parent = runtime_dir.filter(usable).unwrap_or_else(|| "/tmp".into());
    let dir = parent.join(format!("gpushim-{}", outer_uid()));
    // Anyone can make a folder in /tmp, and what is in this one decides which files are mounted.
    create_dir(&dir, 0o700)?;
    let metadata = dir.symlink_metadata()?;
    ensure!(
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o22 == 0,
        "{} is not this user's private folder; remove it, or set XDG_RUNTIME_DIR",
        dir.display()
    );
    Ok(dir)
}

/// Tells apart the users behind rootless engines, who are all root inside.
fn outer_uid() -> String {
    let uid = geteuid().to_string();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let mapped = map.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        (fields.next()? == uid).then(|| fields.next())?
    });
    mapped.map_or(uid.clone(), String::from)
}

/// Makes `path` with exactly `mode`, and any missing folders above it as readable to all.
pub fn create_dir(path: &Path, mode: u32) -> Result<()> {
    let make = || DirBuilder::new().mode(mode).create(path);
    let made = match (make(), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            create_dir(parent, 0o755)?;
            make()
        }
        (made, _) => made,
    };
    match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode)))
            .with_context(|| format!("cannot make {}", path.display())),
    }
}

/// A short file name for `key`, the same in every release.
pub fn name_for(key: &[u8]) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(key);
    format!("{:016x}", hasher.finish())
}

/// Takes the lock at `path`, which is held until the file is dropped or the process dies.
pub fn lock(path: &Path, patience: Duration) -> Result<File> {
    let context = || format!("cannot lock {}", path.display());
    let file = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .with_context(context)?;
    if file.try_lock().is_ok() {
        return Ok(file);
    }
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(file.lock().map(|()| file)));
    let locked = receiver.recv_timeout(patience).with_context(|| {
        format!("another gpushim has held {} for {} s", path.display(), patience.as_secs())
    })?;
    locked.with_context(context)
}
