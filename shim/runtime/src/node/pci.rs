//! A device's place in the PCI tree, and how near two places are.

use std::fmt;
use std::path::Path;

use gpushim_config::PciAddress;

use crate::sys::attribute;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub address: Option<PciAddress>,
    /// From the host bridge (`pci0000:00`) down, without the device itself.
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

impl Place {
    pub fn of_address(address: PciAddress) -> Self {
        let place = Self::of_device(Path::new(&format!("/sys/bus/pci/devices/{address}")));
        Self { address: Some(address), ..place }
    }

    /// `link` leads to the device's sysfs folder. A soft device has no place.
    pub fn of_device(link: &Path) -> Self {
        let Ok(dir) = link.canonicalize() else { return Self::default() };
        let names = dir.iter().filter_map(|name| name.to_str());
        let below_bridge =
            names.skip_while(|name| !(name.starts_with("pci") && name.contains(':')));
        let mut bridges: Vec<String> = below_bridge.map(String::from).collect();
        // A sub-function's folder lies below its PCI function's.
        let Some(function) = bridges.iter().rposition(|name| PciAddress::parse(name).is_some())
        else {
            return Self::default();
        };
        let function_dir = dir.ancestors().nth(bridges.len() - 1 - function).unwrap_or(&dir);
        let numa_node =
            attribute(function_dir.join("numa_node")).and_then(|node| node.parse().ok());
        let address = bridges[function].parse().ok();
        bridges.truncate(function);
        Self { address, bridges, numa_node }
    }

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
            Self::System => "no PCIe or NUMA tie",
            Self::NumaNode => "same NUMA node",
            Self::HostBridge => "same host bridge",
            Self::Switch(_) => "same PCIe switch",
        })
    }
}
