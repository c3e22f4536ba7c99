//! The device nodes in `/dev/dri`, which both vendors' GPUs have.

use std::path::Path;

use gpushim_cdi::DeviceNode;
use gpushim_core::wire::inventory::GpuInfo;

use crate::log::PassOver;
use crate::system::device_node::{self, can_open};

/// Those of a GPU's graphics and video device nodes that the caller can open.
pub fn display_nodes(dev_dir: &Path, gpu: &GpuInfo) -> Vec<DeviceNode> {
    gpu.drm.iter().filter_map(|name| open_node(dev_dir, name)).collect()
}

/// Returns `None` unless the caller can open `dri/NAME`.
pub fn open_node(dev_dir: &Path, name: &str) -> Option<DeviceNode> {
    let node = device_node::read(dev_dir, &format!("dri/{name}"));
    node.pass_over("a DRM device node").filter(|node| can_open(node.on_host()))
}
