//! Mounting a host directory that another user could replace, from a `createContainer` hook.
//!
//! A runtime follows symbolic links in the source of a mount, long after gpushim has checked it. This
//! opens the source without following any, and mounts what it has opened.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::hook::LateBind;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::system::files::is_same_file;
use crate::system::rootfs::{Root, path_of};

/// The runtime must already have mounted a tmpfs on each destination below `root`.
pub fn mount_all(root: &Path, binds: &[LateBind]) -> Result<()> {
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let host = Root::open("/".as_ref())?;
    for bind in binds {
        mount_one(&host, &image, bind)
            .with_context(|| format!("cannot mount {}", bind.source.display()))?;
    }
    Ok(())
}

fn mount_one(host: &Root, image: &Root, bind: &LateBind) -> Result<()> {
    let source = host
        .find_without_links(&bind.source)
        .context("it has been removed or replaced by a link, or is closed to the container")?;
    let placeholder = image.find(&bind.destination)?;
    ensure!(fstatfs(&placeholder)?.filesystem_type() == TMPFS_MAGIC, "its mount point is missing");
    let none = None::<&str>;
    mount(Some(&path_of(&source)), &path_of(&placeholder), none, MsFlags::MS_BIND, none)?;

    let mounted = image.find(&bind.destination)?;
    ensure!(is_same_file(path_of(&mounted), path_of(&source)), "the image leads it elsewhere");
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    flags.set(MsFlags::MS_RDONLY, bind.read_only);
    mount(none, &path_of(&mounted), none, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | flags, none)?;
    Ok(mount(none, &path_of(&mounted), none, MsFlags::MS_PRIVATE, none)?)
}
