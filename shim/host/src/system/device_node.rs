//! Reading device nodes on the host.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::{DeviceNode, NodeType};
use nix::sys::stat::{major, minor};
use nix::unistd::{AccessFlags, access};
use rustix::fs::getxattr;

use super::files::{attribute, names_in};
use super::privileges::in_user_namespace;
use crate::log::PassOver;

/// `access` honours the device cgroup, and unlike `open` it cannot wake a GPU for seconds.
pub fn can_open(node: &Path) -> bool {
    access(node, AccessFlags::R_OK | AccessFlags::W_OK).pass_over(node.display()).is_some()
}

/// The check for a device node that programs only read, such as an `nvidia-caps` node.
pub fn can_read(node: &Path) -> bool {
    access(node, AccessFlags::R_OK).pass_over(node.display()).is_some()
}

/// A container's `/dev/NAME`, standing for `NAME` in the host's `dev_dir`. It has no numbers yet.
pub fn named(dev_dir: &Path, name: &str) -> DeviceNode {
    let host_path = (dev_dir != Path::new("/dev")).then(|| dev_dir.join(name));
    DeviceNode { path: Path::new("/dev").join(name), host_path, ..DeviceNode::default() }
}

/// The same as `named`, with the type, numbers, mode and group that the host's device node has.
pub fn read(dev_dir: &Path, name: &str) -> Result<DeviceNode> {
    let mut node = named(dev_dir, name);
    complete(&mut node)?;
    Ok(node)
}

/// Every device node in one subdirectory of `dev_dir`.
pub fn all_in(dev_dir: &Path, subdirectory: &str) -> Vec<DeviceNode> {
    let names = names_in(dev_dir.join(subdirectory)).into_iter();
    names
        .filter_map(|name| read(dev_dir, &format!("{subdirectory}/{name}")).pass_over(subdirectory))
        .collect()
}

/// Fills in the type, numbers and mode from the host's device node, and its group if opening it takes
/// one.
///
/// A dynamic major changes each time its module loads. So the numbers in a CDI spec count only if the
/// host has no device node of that path and type.
pub fn complete(node: &mut DeviceNode) -> Result<()> {
    let is_self_contained = node.node_type.is_some_and(|t| node.major != 0 || t == NodeType::Fifo);
    let found = stat(node.on_host()).with_context(|| node.on_host().display().to_string());
    if is_self_contained && found.is_err() {
        found.pass_over("using the spec's numbers");
        return Ok(());
    }
    let (host_type, metadata) = found?;
    node.file_mode.get_or_insert(metadata.mode() & 0o7777);
    node.gid = node.gid.or_else(|| needed_group(node.on_host(), &metadata));
    if *node.node_type.get_or_insert(host_type) != host_type {
        let path = node.on_host().display();
        ensure!(is_self_contained, "{path}: the host's device node has another type");
    } else if host_type != NodeType::Fifo {
        node.major = major(metadata.rdev()).try_into()?;
        node.minor = minor(metadata.rdev()).try_into()?;
    }
    Ok(())
}

/// The device node's group, if that may read or write it while others may not.
fn needed_group(path: &Path, metadata: &Metadata) -> Option<u32> {
    let favours_group = (metadata.mode() >> 3) & !metadata.mode() & 0o6 != 0;
    // A rootless container stays its user, who may own the device node or be in its access list. It
    // also keeps its groups if its namespace may not change them.
    let opens_anyway = || {
        in_user_namespace()
            && (metadata.uid() == 0
                || getxattr(path, "system.posix_acl_access", &mut [0u8; 0][..]).is_ok()
                || attribute("/proc/self/setgroups").is_some_and(|rule| rule == "deny"))
    };
    (favours_group && metadata.gid() != 0 && !opens_anyway()).then(|| metadata.gid())
}

fn stat(path: &Path) -> Result<(NodeType, Metadata)> {
    let metadata = path.metadata().context("no device node there")?;
    let node_type = match metadata.file_type() {
        kind if kind.is_char_device() => NodeType::Char,
        kind if kind.is_block_device() => NodeType::Block,
        kind if kind.is_fifo() => NodeType::Fifo,
        _ => bail!("it is not a device node"),
    };
    Ok((node_type, metadata))
}
