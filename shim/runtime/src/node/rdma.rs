//! RDMA devices, from sysfs.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use gpushim_cdi::DeviceNode;
use serde::Serialize;

use super::gpu::Driver;
use super::pci::Place;
use super::{attribute, can_open, live_node, names_in};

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
}

#[derive(Clone, Debug)]
pub struct RdmaDevice {
    pub name: String,
    pub place: Place,
    pub mellanox: bool,
    pub ports: Vec<Port>,
    /// Its `uverbs` node, if there is one that the caller can open.
    pub node: Option<DeviceNode>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Port {
    pub number: u32,
    pub active: bool,
    pub link_layer: LinkLayer,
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
    pub fn active_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.active)
    }

    /// That of its first active port.
    pub fn link_layer(&self) -> Option<LinkLayer> {
        self.active_ports().next().map(|port| port.link_layer)
    }
}

impl Fabric {
    pub fn read(driver: Option<&Driver>) -> Self {
        // A uverbs number says nothing about the device's name or order.
        let verbs = Path::new("/sys/class/infiniband_verbs");
        let node_names: HashMap<String, String> = (names_in(verbs).into_iter())
            .filter_map(|name| Some((attribute(verbs.join(&name).join("ibdev"))?, name)))
            .collect();

        let class = Path::new("/sys/class/infiniband");
        let read_device = |name: String| {
            let dir = class.join(&name);
            RdmaDevice {
                place: Place::of_device(&dir.join("device")),
                // udev may have renamed it.
                mellanox: name.starts_with("mlx")
                    || attribute(dir.join("device/vendor")).is_some_and(|id| id == "0x15b3"),
                ports: read_ports(&dir),
                node: node_names.get(&name).and_then(|node| openable_node(node)),
                name,
            }
        };
        let mut devices: Vec<_> = names_in(class).into_iter().map(read_device).collect();
        devices.sort_by_key(|device| (device.place.address.is_none(), device.place.address));

        let slots = driver.into_iter().flat_map(|driver| &driver.slots);
        Self {
            devices,
            connection_manager: openable_node("rdma_cm"),
            exclusive: attribute("/sys/module/ib_core/parameters/netns_mode").as_deref()
                == Some("N"),
            gpu_places: slots.copied().map(Place::of_address).collect(),
        }
    }
}

fn openable_node(name: &str) -> Option<DeviceNode> {
    let node = live_node(Path::new("/dev"), &format!("infiniband/{name}")).ok();
    node.filter(|node| can_open(node.on_host()))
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
