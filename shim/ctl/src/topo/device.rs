//! A GPU or an RDMA device, as `topo` describes it.

use gpushim::allocation::numbering::linked_to;
use gpushim::node::gpu::{Gpu, GpuFacts, Vendor};
use gpushim::node::pci::Place;
use gpushim::node::rdma::{Fabric, RdmaDevice};
use gpushim::sys::attribute;
use gpushim_config::{PciAddress, words};
use serde::Serialize;

use crate::output;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device<'a> {
    pub name: String,
    pub pci: Option<PciAddress>,
    pub numa_node: Option<u32>,
    /// The host bridge or PCIe switch that the device is connected to.
    pub parent: String,
    pub description: String,
    #[serde(skip)]
    pub place: Place,
    #[serde(skip)]
    pub gpu: Option<&'a GpuFacts>,
}

impl<'a> Device<'a> {
    pub fn of_gpu(index: &str, gpu: &'a Gpu, all: &[Gpu], fabric: &Fabric, vendor: Vendor) -> Self {
        let facts = &gpu.facts;
        let place = fabric.gpu_places.iter().find(|place| place.address == Some(facts.card));
        let mut details = vec![facts.model.clone()];
        let linked = linked_to(gpu, all);
        if !linked.is_empty() {
            details.push(format!("{} to {}", vendor.link_name(facts), output::ranges(&linked)));
        }
        Self::new(format!("GPU{index}"), place.cloned().unwrap_or_default(), details, Some(facts))
    }

    pub fn of_rdma_device(device: &RdmaDevice) -> Self {
        let ports = device.ports.iter().map(|port| {
            if port.active {
                format!("{} {} Gb/s", port.link_layer, port.rate)
            } else {
                format!("{} down", port.link_layer)
            }
        });
        let interfaces = device.ports.iter().filter_map(|port| port.interface.as_ref());
        let details = vec![words::join(ports, " + "), words::join(interfaces, " ")];
        Self::new(device.name.clone(), device.place.clone(), details, None)
    }

    fn new(
        name: String,
        place: Place,
        mut details: Vec<String>,
        gpu: Option<&'a GpuFacts>,
    ) -> Self {
        details.extend(place.address.and_then(pcie_link));
        details.retain(|detail| !detail.is_empty());
        Self {
            name,
            pci: place.address,
            numa_node: place.numa_node,
            parent: parent(&place.bridges),
            description: details.join(", "),
            place,
            gpu,
        }
    }
}

fn parent(bridges: &[String]) -> String {
    match bridges {
        [] => "no PCI parent".into(),
        // In sysfs: the host bridge, a root port, and the switch's upstream and downstream ports.
        [_, _, switch, _, ..] => format!("PCIe switch {switch}"),
        // In a topology file: the CPU, and then the switch as a single entry.
        [cpu, switch, ..] if cpu.starts_with("cpu") => format!("PCIe switch {switch}"),
        [bridge, ..] => format!("host bridge {bridge}"),
    }
}

/// The highest speed and width of the device's PCIe link.
fn pcie_link(address: PciAddress) -> Option<String> {
    let read = |name| attribute(format!("/sys/bus/pci/devices/{address}/max_link_{name}"));
    Some(format!("PCIe {} GT/s x{}", read("speed")?.split(' ').next()?, read("width")?))
}
