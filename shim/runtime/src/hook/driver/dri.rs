//! `/dev/dri`. It is in the container's own `/dev`, and so leaves nothing in the image.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use gpushim_cdi::DeviceNode;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, SFlag, fchmodat, makedev, mkdirat, mknodat};
use nix::unistd::{fchownat, symlinkat};

use super::bind;
use crate::rootfs::{Root, path_of};

const DIR_MODE: Mode = Mode::from_bits_truncate(0o755);

pub fn make_nodes(image: &Root, nodes: &[DeviceNode]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let dri = open(image).context("cannot make /dev/dri")?;
    nodes.iter().try_for_each(|node| {
        make_node(&dri, node).with_context(|| format!("cannot make {}", node.path.display()))
    })
}

pub fn link_by_path(image: &Root, links: &[(String, String)]) -> nix::Result<()> {
    if links.is_empty() {
        return Ok(());
    }
    let dri = open(image)?;
    mkdirat(&dri, "by-path", DIR_MODE)?;
    links.iter().try_for_each(|(name, node)| {
        symlinkat(&*["../", node].concat(), &dri, &*["by-path/", name].concat())
    })
}

fn open(image: &Root) -> nix::Result<OwnedFd> {
    match mkdirat(image.find_direct("/dev".as_ref())?, "dri", DIR_MODE) {
        Ok(()) | Err(Errno::EEXIST) => image.find_direct("/dev/dri".as_ref()),
        Err(error) => Err(error),
    }
}

/// As a runtime does it, which binds the host's node where it may make none.
fn make_node(dri: &OwnedFd, node: &DeviceNode) -> Result<()> {
    let name = node.path.file_name().context("it has no name")?;
    let numbers = makedev(node.major.try_into()?, node.minor.try_into()?);
    match mknodat(dri, name, SFlag::S_IFCHR, Mode::empty(), numbers) {
        Err(Errno::EPERM) => {
            let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
            let mount_point = openat(dri, name, flags, Mode::empty())?;
            return Ok(bind(node.on_host(), &path_of(&mount_point))?);
        }
        made => made?,
    }
    let (uid, gid) = (node.uid.map(Into::into), node.gid.map(Into::into));
    fchownat(dri, name, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)?;
    let mode = Mode::from_bits_truncate(node.file_mode.unwrap_or(0o666));
    Ok(fchmodat(dri, name, mode, FchmodatFlags::FollowSymlink)?)
}
