//! RDMA devices, from sysfs.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::DeviceNode;
use gpushim_config::Config;
use serde::Serialize;

use super::gpu::Driver;
use super::live_node;
use super::pci::{Closeness, Place};
use super::topology::Topology;
use crate::sys::{attribute, can_open, names_in};

#[derive(Debug, Default)]
pub struct Fabric {
    /// In PCI order, with soft devices last.
    pub devices: Vec<RdmaDevice>,
    /// `rdma_cm`, where its module is loaded.
    pub connection_manager: Option<DeviceNode>,
    /// Devices are visible in one network namespace only.
    pub exclusive: bool,
    /// Where the node's GPUs are: all of them, so that a pairing is the same for every caller.
    pub gpu_places: Vec<Place>,
    /// The topology file that the places come from, if they do not come from sysfs.
    pub topology: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct RdmaDevice {
    pub name: String,
    pub place: Place,
    pub mellanox: bool,
    /// A virtual function or sub-function of a card that this node has too.
    pub is_virtual: bool,
    pub ports: Vec<Port>,
    /// Its `uverbs` node, and whether the caller can open that.
    pub node: Option<DeviceNode>,
    pub open: bool,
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
    /// EFA reports neither of the others.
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

impl RdmaDevice {
    /// Those of its link layer.
    pub fn active_ports(&self) -> impl Iterator<Item = &Port> {
        let layer = self.link_layer();
        self.ports.iter().filter(move |port| port.active && Some(port.link_layer) == layer)
    }

    /// An older card can have a port of each kind, and is then taken for InfiniBand.
    pub fn link_layer(&self) -> Option<LinkLayer> {
        self.ports.iter().filter(|port| port.active).map(|port| port.link_layer).max()
    }

    pub fn rate(&self) -> u32 {
        self.active_ports().map(|port| port.rate).max().unwrap_or(0)
    }
}

impl Fabric {
    #[inline(never)]
    pub fn read(driver: Option<&Driver>, config: &Config) -> Result<Self> {
        let mut fabric = Self::from_sysfs(driver);
        let nics: Vec<_> = fabric.devices.iter().map(|device| &device.place).collect();
        let shares_switch =
            |gpu: &Place| nics.iter().any(|nic| gpu.closeness(nic) > Closeness::HostBridge);
        let topology = match &config.rdma.topology {
            // One configuration serves a cluster, whose other nodes need not have the file.
            _ if nics.is_empty() || fabric.gpu_places.is_empty() => None,
            Some(file) => Some(Topology::read(file)?),
            None if fabric.gpu_places.iter().any(shares_switch) => None,
            None => Topology::find(&fabric.gpu_places, &nics),
        };
        if let Some(topology) = topology {
            let nics = fabric.devices.iter_mut().map(|device| &mut device.place);
            for place in fabric.gpu_places.iter_mut().chain(nics) {
                *place = topology.place_of(place).unwrap_or(place).clone();
            }
            fabric.topology = Some(topology.file);
        }
        Ok(fabric)
    }

    fn from_sysfs(driver: Option<&Driver>) -> Self {
        // A uverbs number says nothing about the device's name or order.
        let verbs = Path::new("/sys/class/infiniband_verbs");
        let node_names: HashMap<String, String> = (names_in(verbs).into_iter())
            .filter_map(|name| Some((attribute(verbs.join(&name).join("ibdev"))?, name)))
            .collect();

        let class = Path::new("/sys/class/infiniband");
        let read_device = |name: String| {
            let dir = class.join(&name);
            let node = node_names.get(&name).and_then(|node| verbs_node(node));
            RdmaDevice {
                open: node.as_ref().is_some_and(|node| can_open(&node.path)),
                place: Place::of_device(&dir.join("device")),
                // udev may have renamed it.
                mellanox: name.starts_with("mlx")
                    || attribute(dir.join("device/vendor")).is_some_and(|id| id == "0x15b3"),
                is_virtual: ["physfn", "sfnum"]
                    .iter()
                    .any(|mark| dir.join("device").join(mark).exists()),
                ports: read_ports(&dir),
                node,
                name,
            }
        };
        let mut devices: Vec<_> = names_in(class).into_iter().map(read_device).collect();
        devices.sort_by_key(|device| {
            (device.place.address.is_none(), device.place.address, device.name.len())
        });

        let slots = driver.into_iter().flat_map(|driver| &driver.slots);
        Self {
            devices,
            connection_manager: verbs_node("rdma_cm").filter(|node| can_open(&node.path)),
            exclusive: attribute("/sys/module/ib_core/parameters/netns_mode").as_deref()
                == Some("N"),
            topology: None,
            gpu_places: slots.copied().map(Place::of_address).collect(),
        }
    }
}

fn verbs_node(name: &str) -> Option<DeviceNode> {
    live_node(Path::new("/dev"), &format!("infiniband/{name}")).ok()
}

fn read_ports(device: &Path) -> Vec<Port> {
    let numbers = names_in(device.join("ports"));
    let read_port = |number: u32| {
        let port = device.join(format!("ports/{number}"));
        Port {
            number,
            active: attribute(port.join("state")).is_some_and(|state| state.ends_with(": ACTIVE")),
            link_layer: match attribute(port.join("link_layer")).as_deref() {
                Some("InfiniBand") => LinkLayer::InfiniBand,
                Some("Ethernet") => LinkLayer::Ethernet,
                _ => LinkLayer::Other,
            },
            rate: attribute(port.join("rate"))
                .and_then(|rate| rate.split([' ', '.']).next()?.parse().ok())
                .unwrap_or(0),
            // The first GID belongs to the port's own interface, even where that is a bond.
            interface: attribute(port.join("gid_attrs/ndevs/0"))
                .or_else(|| interface_of_port(device, number)),
        }
    };
    numbers.iter().filter_map(|number| number.parse().ok()).map(read_port).collect()
}

fn interface_of_port(device: &Path, port: u32) -> Option<String> {
    let dir = device.join("device/net");
    names_in(&dir).into_iter().find(|name| {
        let index = attribute(dir.join(name).join("dev_port")).and_then(|index| index.parse().ok());
        index.unwrap_or(0u32) + 1 == port
    })
}
