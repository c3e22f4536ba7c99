//! A device's path through the PCI tree, and how close two devices are.

use std::fmt;

use gpushim_config::PciAddress;

/// A software device, such as soft-RoCE, has the default: no address and no bridges.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PciPath {
    pub address: Option<PciAddress>,
    /// The bridges from the host bridge (`pci0000:00`) down to the device, which is not included.
    pub bridges: Vec<String>,
    pub numa_node: Option<u32>,
}

/// Ordered from farthest to nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Closeness {
    System,
    NumaNode,
    HostBridge,
    /// Below one root port, with this many bridges in common.
    Switch(usize),
}

impl PciPath {
    pub fn closeness(&self, other: &Self) -> Closeness {
        match self.bridges.iter().zip(&other.bridges).take_while(|(a, b)| a == b).count() {
            0 if self.numa_node.is_some() && self.numa_node == other.numa_node => {
                Closeness::NumaNode
            }
            0 => Closeness::System,
            1 => Closeness::HostBridge,
            shared => Closeness::Switch(shared),
        }
    }
}

impl fmt::Display for Closeness {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::System => "no shared host bridge or NUMA node",
            Self::NumaNode => "same NUMA node",
            Self::HostBridge => "same host bridge",
            Self::Switch(_) => "same PCIe switch",
        })
    }
}
