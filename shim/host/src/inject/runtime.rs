//! Installing the driver from a `createContainer` hook. The hook runs in the container's mount namespace
//! before the root is switched, so the host's paths still resolve.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::driver::DriverMount;
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::fill::fill;
use super::overmount::Overmount;
use crate::system::rootfs::{Root, path_of};

/// The runtime must already have mounted a tmpfs on the driver's directory below `root`.
pub fn install(root: &Path, driver: DriverMount) -> Result<()> {
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let dir = driver.dir.display();
    let tmpfs = image
        .find_without_links(&driver.dir)
        .with_context(|| format!("cannot open {dir}, which must not be a link in the image"))?;
    ensure!(fstatfs(&tmpfs)?.filesystem_type() == TMPFS_MAGIC, "{dir} is not gpushim's tmpfs");

    let mounts = fill(&image, &path_of(&tmpfs), driver, |source, target| {
        bind(source, target).with_context(|| {
            format!("cannot mount {}; run `gpushimctl discover`", source.display())
        })
    })?;
    make_read_only(&tmpfs).context("cannot make the driver's files read-only")?;
    for Overmount { source, target, handle } in &mounts.overmounts {
        bind(source, &path_of(handle))
            .with_context(|| format!("cannot mount over {}", target.display()))?;
    }
    Ok(())
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
}

/// `mount_setattr` changes the tmpfs and every bind mount in it with one call.
fn make_read_only(tmpfs: &OwnedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and the size is that of the struct pointed at.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tmpfs.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    Errno::result(status)?;
    Ok(())
}
