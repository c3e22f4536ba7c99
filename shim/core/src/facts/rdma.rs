//! The host's RDMA devices.

use std::fmt;
use std::path::PathBuf;

use gpushim_cdi::DeviceNode;
use gpushim_config::{Config, PciAddress};
use serde::Serialize;

use super::pci::{Closeness, PciPath};

#[derive(Debug, Default)]
pub struct Fabric {
    /// In PCI order, with software devices last.
    pub devices: Vec<RdmaDevice>,
    /// The `rdma_cm` device node, if its module is loaded.
    pub connection_manager: Option<DeviceNode>,
    /// The kernel shows each RDMA device in only one network namespace.
    pub exclusive: bool,
    /// The PCI paths of all the host's GPUs, including those that the caller cannot open. A GPU is
    /// therefore paired with the same RDMA device for every caller.
    pub gpu_paths: Vec<PciPath>,
    /// The topology file that the PCI paths come from, if they do not come from sysfs.
    pub topology: Option<PathBuf>,
    /// Why the topology file that the configuration names cannot be used.
    pub topology_error: Option<String>,
    /// Set if there is no device although the host has a card: the module that would provide one.
    pub missing_module: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub struct RdmaDevice {
    pub name: String,
    pub pci: PciPath,
    pub mellanox: bool,
    /// It is a virtual function or sub-function of a card that the host also has.
    pub is_virtual: bool,
    pub ports: Vec<Port>,
    /// Its `uverbs` device node.
    pub node: Option<DeviceNode>,
    pub can_open: bool,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub number: u32,
    pub active: bool,
    pub link_layer: LinkLayer,
    /// In Gb/s.
    pub rate: u32,
    pub interface: Option<String>,
}

/// Ordered from least to most likely to be the compute fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    Ethernet,
    /// AWS's EFA reports neither Ethernet nor InfiniBand.
    Other,
    InfiniBand,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Ethernet => "RoCE",
            Self::Other => "other",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

impl Fabric {
    /// The devices that a container can be given.
    pub fn usable(&self, config: &Config) -> Vec<&RdmaDevice> {
        self.devices.iter().filter(|device| device.obstacle(config).is_none()).collect()
    }

    /// A card's second port or a spare NIC is often unplugged on purpose. So a device is expected to be
    /// active only if it shares a PCIe switch with a GPU, or if it is InfiniBand and no other device
    /// is active.
    pub fn should_be_active(&self, device: &RdmaDevice, active: &[&RdmaDevice]) -> bool {
        let card = |device: &RdmaDevice| device.pci.address.map(PciAddress::first_function);
        if active.iter().any(|other| card(other) == card(device)) {
            return false;
        }
        let is_beside_gpu =
            self.gpu_paths.iter().any(|gpu| gpu.closeness(&device.pci) > Closeness::HostBridge);
        let is_infiniband =
            device.ports.iter().any(|port| port.link_layer == LinkLayer::InfiniBand);
        is_beside_gpu || (is_infiniband && active.is_empty())
    }

    /// Whether any GPU shares a PCIe switch with an RDMA device. If none does, a hypervisor may be
    /// hiding the real tree.
    pub fn has_shared_switch(&self) -> bool {
        self.gpu_paths.iter().any(|gpu| {
            self.devices.iter().any(|device| gpu.closeness(&device.pci) > Closeness::HostBridge)
        })
    }
}

impl RdmaDevice {
    /// The link layer of its active ports, or `None` if no port is active. An older card can have a
    /// port of each kind, and then counts as InfiniBand.
    pub fn link_layer(&self) -> Option<LinkLayer> {
        self.ports.iter().filter(|port| port.active).map(|port| port.link_layer).max()
    }

    /// The active ports that have the device's link layer.
    pub fn active_ports(&self) -> impl Iterator<Item = &Port> {
        let layer = self.link_layer();
        self.ports.iter().filter(move |port| port.active && Some(port.link_layer) == layer)
    }

    pub fn rate(&self) -> u32 {
        self.active_ports().map(|port| port.rate).max().unwrap_or(0)
    }

    /// Why the device cannot be given to a container, worded to follow its name.
    pub fn obstacle(&self, config: &Config) -> Option<String> {
        if !config.rdma.includes(&self.name) {
            Some(format!("is not allowed by [rdma] devices in {}", config.path.display()))
        } else if self.link_layer().is_none() {
            Some("has no active port (check its cable and switch with `rdma link`)".into())
        } else if self.node.is_none() || !self.can_open {
            Some(
                "has no uverbs device node that this caller can open (is ib_uverbs loaded?)".into(),
            )
        } else {
            None
        }
    }
}
