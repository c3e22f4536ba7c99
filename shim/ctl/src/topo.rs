//! `gpushimctl topo`: the node as a picture, and the distances between its devices.

use std::collections::BTreeMap;

use anyhow::Result;
use gpushim::allocation::numbering::{labels, linked_to};
use gpushim::node::gpu::{Gpu, GpuFacts, Vendor};
use gpushim::node::pci::{Closeness, Place};
use gpushim::node::rdma::{Fabric, RdmaDevice};
use gpushim::sys::attribute;
use gpushim_config::{Config, PciAddress, words};
use serde::Serialize;
use serde_json::json;

use crate::output::{self, Colour};

const LEGEND: &str = "
  NV#   joined by # NVLinks      XGMI  in one XGMI hive
  PIX   one PCIe switch          PXB   several PCIe switches     PHB   a host bridge
  NODE  within a NUMA node       SYS   across NUMA nodes";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Device<'a> {
    name: String,
    pci: Option<PciAddress>,
    numa_node: Option<u32>,
    /// The host bridge or switch that it hangs from.
    parent: String,
    description: String,
    #[serde(skip)]
    place: Place,
    #[serde(skip)]
    gpu: Option<&'a GpuFacts>,
}

pub fn run(json: bool, config: &Config) -> Result<()> {
    let vendor = Vendor::of_node();
    let (gpus, driver) = vendor.read(config)?;
    let fabric = Fabric::read(driver.as_ref(), config)?;
    let cards = labels(&gpus)
        .into_iter()
        .zip(&gpus)
        .map(|(label, gpu)| of_gpu(&label, gpu, &gpus, &fabric, vendor));
    let devices: Vec<Device> = cards.chain(fabric.devices.iter().map(of_rdma_device)).collect();
    let row = |from: &Device| devices.iter().map(|to| distance(from, to, vendor)).collect();
    let matrix: Vec<Vec<String>> = devices.iter().map(row).collect();
    if json {
        return output::json(
            &json!({ "devices": devices, "matrix": matrix, "topologyFile": fabric.topology }),
        );
    }
    if devices.is_empty() {
        return output::line("This node has no GPU and no RDMA device.");
    }
    fabric
        .topology
        .iter()
        .try_for_each(|file| output::line(&format!("The PCI tree is from {}.", file.display())))?;
    draw(&devices)?;
    output::line("")?;
    let names = || devices.iter().map(|device| device.name.clone());
    let rows = names().zip(matrix).map(|(name, row)| [vec![name], row].concat());
    output::grid(
        &std::iter::once([String::new()].into_iter().chain(names()).collect())
            .chain(rows)
            .collect::<Vec<_>>(),
    )?;
    output::text(LEGEND)
}

impl<'a> Device<'a> {
    fn new(name: String, place: Place, details: [String; 2], gpu: Option<&'a GpuFacts>) -> Self {
        // Below a root port come a switch's own two ports. A topology file names the switch alone.
        let parent = match &place.bridges[..] {
            [] => "no PCI parent".into(),
            [_, _, switch, _, ..] => format!("PCIe switch {switch}"),
            [cpu, switch, ..] if cpu.starts_with("cpu") => format!("PCIe switch {switch}"),
            [bridge, ..] => format!("host bridge {bridge}"),
        };
        let link = place.address.and_then(|address| {
            let read = |name| attribute(format!("/sys/bus/pci/devices/{address}/max_link_{name}"));
            Some(format!("PCIe {} GT/s x{}", read("speed")?.split(' ').next()?, read("width")?))
        });
        let description =
            words::join(details.into_iter().chain(link).filter(|detail| !detail.is_empty()), ", ");
        Self {
            name,
            pci: place.address,
            numa_node: place.numa_node,
            parent,
            description,
            place,
            gpu,
        }
    }
}

fn of_gpu<'a>(
    label: &str,
    gpu: &'a Gpu,
    all: &[Gpu],
    fabric: &Fabric,
    vendor: Vendor,
) -> Device<'a> {
    let facts = &gpu.facts;
    let place = fabric
        .gpu_places
        .iter()
        .find(|place| place.address == Some(facts.card))
        .cloned()
        .unwrap_or_default();
    let linked = linked_to(gpu, all);
    let links = if linked.is_empty() {
        String::new()
    } else {
        format!("{} to {}", vendor.link_name(facts), output::ranges(&linked))
    };
    Device::new(format!("GPU{label}"), place, [facts.model.clone(), links], Some(facts))
}

fn of_rdma_device(device: &RdmaDevice) -> Device<'_> {
    let ports = device.ports.iter().map(|port| match port.active {
        true => format!("{} {} Gb/s", port.link_layer, port.rate),
        false => format!("{} down", port.link_layer),
    });
    let interfaces =
        words::join(device.ports.iter().filter_map(|port| port.interface.as_ref()), " ");
    Device::new(
        device.name.clone(),
        device.place.clone(),
        [words::join(ports, " + "), interfaces],
        None,
    )
}

fn draw(devices: &[Device]) -> Result<()> {
    let mut tree: BTreeMap<Option<u32>, BTreeMap<&str, Vec<&Device>>> = BTreeMap::new();
    for device in devices {
        tree.entry(device.numa_node).or_default().entry(&device.parent).or_default().push(device);
    }
    let width = devices.iter().map(|device| device.name.len()).max().unwrap_or(0);
    let branch = |at: usize, count: usize| {
        if at + 1 == count { ("└─", "  ") } else { ("├─", "│ ") }
    };
    for (numa_node, parents) in &tree {
        output::line(&numa_node.map_or("No NUMA node".into(), |node| format!("NUMA node {node}")))?;
        for (at, (parent, children)) in parents.iter().enumerate() {
            let (fork, trunk) = branch(at, parents.len());
            output::line(&format!("{fork} {parent}"))?;
            for (at, Device { name, pci, description, gpu, .. }) in children.iter().enumerate() {
                let (fork, pci) = (
                    branch(at, children.len()).0,
                    pci.map(|pci| format!("{pci}  ")).unwrap_or_default(),
                );
                let colour = if gpu.is_some() { Colour::Green } else { Colour::Cyan };
                output::marked(
                    &format!("{trunk} {fork} {name:width$}  {pci}{description}"),
                    name,
                    colour,
                )?;
            }
        }
    }
    Ok(())
}

/// In the words of `nvidia-smi topo -m`.
fn distance(from: &Device, to: &Device, vendor: Vendor) -> String {
    if from.name == to.name {
        return "X".into();
    }
    if let Some((a, b)) = from.gpu.zip(to.gpu).filter(|(a, b)| a.is_linked_to(b)) {
        let direct = a.links.iter().filter(|end| **end == b.pci).count();
        return match vendor {
            Vendor::Nvidia => format!("NV{}", direct + a.links_to_switch.min(b.links_to_switch)),
            Vendor::Amd => "XGMI".into(),
        };
    }
    let depth = from.place.bridges.len().max(to.place.bridges.len());
    match from.place.closeness(&to.place) {
        Closeness::Switch(shared) if depth <= shared + 1 => "PIX",
        Closeness::Switch(_) => "PXB",
        Closeness::HostBridge => "PHB",
        Closeness::NumaNode => "NODE",
        Closeness::System => "SYS",
    }
    .into()
}
