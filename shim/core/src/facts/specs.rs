//! The devices behind a request's CDI names.

use std::path::PathBuf;

use gpushim_cdi::{ContainerEdits, DeviceNode, QualifiedName};
use gpushim_config::Gpus;

use crate::request::Asked;
use crate::vendor::Vendor;

#[derive(Debug, Default)]
pub struct SpecDevices {
    pub defined: Vec<SpecDevice>,
    /// GPUs that were asked for by CDI name, and that come from the inventory and not a spec file.
    pub from_inventory: Vec<Asked<Gpus>>,
    /// The vendor of the GPUs in `from_inventory`.
    pub inventory_vendor: Option<Vendor>,
    /// Why files were skipped that might have defined one of the names.
    pub problems: Vec<String>,
}

#[derive(Debug)]
pub struct SpecDevice {
    pub name: QualifiedName,
    pub file: PathBuf,
    /// The spec's edits, with the device numbers that the host has now.
    pub edits: ContainerEdits,
}

impl SpecDevices {
    pub fn device_nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.defined.iter().flat_map(|device| &device.edits.device_nodes)
    }

    pub fn includes(&self, node: &DeviceNode) -> bool {
        self.device_nodes().any(|other| other.is_same_device(node))
    }

    /// The vendor of the GPUs that the names bring, if they bring any.
    pub fn vendor(&self) -> Option<Vendor> {
        let nodes = self.device_nodes().map(|node| (&*node.path, node.major, node.minor));
        self.inventory_vendor.or_else(|| Vendor::of_device_nodes(&nodes.collect::<Vec<_>>()))
    }
}
