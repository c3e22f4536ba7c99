//! The simulated host's `/dev`, and the making of device nodes in it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::shell::{link, mount, write};

pub const VIDEO_GROUP: u32 = 44;
pub const RENDER_GROUP: u32 = 109;

/// Mounts a new `/dev` with the device nodes and links that every host has.
pub fn build() -> Result<()> {
    mount("tmpfs", "/dev", "mode=755")?;
    for (name, major, minor) in [
        ("null", 1, 3),
        ("zero", 1, 5),
        ("full", 1, 7),
        ("random", 1, 8),
        ("urandom", 1, 9),
        ("tty", 5, 0),
    ] {
        char_device(format!("/dev/{name}"), major, minor)?;
    }
    mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "")?;
    mount("mqueue", "/dev/mqueue", "")?;
    write("/dev/log", "")?;
    link("pts/ptmx", "/dev/ptmx")?;
    link("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        link(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Makes a device node that anyone may open. With no driver behind it, opening it gives `ENXIO`,
/// or `EPERM` where the device cgroup denies it.
pub fn char_device(path: impl AsRef<Path>, major: u64, minor: u64) -> Result<()> {
    let path = path.as_ref();
    write(path, "")?;
    fs::remove_file(path)?;
    mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))
        .with_context(|| format!("cannot make {}", path.display()))?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o666))?)
}

/// Makes a device node that only root and `group` may open.
pub fn group_device(path: &str, major: u64, minor: u64, group: u32) -> Result<()> {
    char_device(path, major, minor)?;
    chown(path, None, Some(group))?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o660))?)
}
