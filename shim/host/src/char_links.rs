//! The links in `/dev/char` that keep a container's devices allowed under systemd's cgroups.
//!
//! runc names a device to systemd by that link, and udev makes none for NVIDIA's device nodes. Without
//! the link, the container loses the device at the next `runc update` or `systemctl daemon-reload`.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gpushim_cdi::{DeviceNode, NodeType};
use gpushim_config::Config;
use gpushim_core::container::Container;
use gpushim_core::facts::gpu::Inventory;
use nix::sys::stat::{major, minor};

use crate::log::PassOver;
use crate::probe::nvidia::device_nodes::dev_dir;
use crate::system::files::{create_dir, names_in};
use crate::system::replace::replace_link;

const DIR: &str = "/dev/char";

/// A major and a minor.
type Numbers = (i64, i64);

/// Links the device nodes that gpushim has `added` to a container, and those that its engine gave.
pub fn for_container(container: &Container, added: &[DeviceNode], config: &Config) {
    for_nodes(added);
    for (path, major, minor) in container.given_devices() {
        // The bundle has only the path in the container, which need not be the host's.
        let elsewhere = || {
            let dirs = ["", "nvidia-caps"].map(|dir| dev_dir(config).join(dir));
            let mut paths =
                dirs.iter().flat_map(|dir| names_in(dir).into_iter().map(|name| dir.join(name)));
            paths.find(|path| !path.is_symlink() && has_numbers(path, (major, minor)))
        };
        let same_path =
            || path.canonicalize().ok().filter(|path| has_numbers(path, (major, minor)));
        ensure_link((major, minor), || same_path().or_else(elsewhere));
    }
}

/// Links every GPU's device nodes, for containers that an engine starts from a CDI spec.
pub fn for_inventory(inventory: &Inventory) {
    if Path::new("/run/systemd/system").exists() {
        for_nodes(inventory.gpus.iter().flat_map(|gpu| gpu.compute_nodes()));
        for_nodes(inventory.driver.iter().flat_map(|driver| &driver.control_nodes));
    }
}

fn for_nodes<'a>(nodes: impl IntoIterator<Item = &'a DeviceNode>) {
    for node in nodes.into_iter().filter(|node| node.node_type == Some(NodeType::Char)) {
        let (numbers, path) = ((node.major, node.minor), node.on_host());
        ensure_link(numbers, || has_numbers(path, numbers).then(|| path.into()));
    }
}

/// A link that leads nowhere or to another device, as after a module's reload, is replaced.
fn ensure_link(numbers: Numbers, find_node: impl FnOnce() -> Option<PathBuf>) {
    let link = Path::new(DIR).join(format!("{}:{}", numbers.0, numbers.1));
    if !has_numbers(&link, numbers)
        && let Some(node) = find_node()
    {
        create_dir(DIR.as_ref(), 0o755)
            .and_then(|()| Ok(replace_link(&link, &node)?))
            .pass_over(format_args!("cannot make {}", link.display()));
    }
}

fn has_numbers(path: &Path, numbers: Numbers) -> bool {
    path.metadata().is_ok_and(|node| {
        let found = [major(node.rdev()), minor(node.rdev())].map(i64::try_from);
        node.file_type().is_char_device() && found == [Ok(numbers.0), Ok(numbers.1)]
    })
}
