//! `gpushimctl list`: the node as a request sees it.

use std::path::PathBuf;

use anyhow::Result;
use gpushim::allocation::numbering::{Numbering, labels, linked_to};
use gpushim::allocation::{Allocation, Holder};
use gpushim::container::Container;
use gpushim::node::Inventory;
use gpushim::node::gpu::{Gpu, Vendor};
use gpushim::node::network::interfaces;
use gpushim::node::rdma::{Fabric, Port};
use gpushim::plan::pairing::pair;
use gpushim::plan::{rdma_obstacle, usable_rdma};
use gpushim_cdi::Registry;
use gpushim_config::{Addresses, Config, PciAddress, words};
use serde::Serialize;

use crate::output;

#[derive(Serialize)]
struct Listing {
    driver: Option<String>,
    gpus: Vec<GpuRow>,
    rdma: Vec<RdmaRow>,
    interfaces: Vec<InterfaceRow>,
    cdi: Vec<CdiRow>,
    problems: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GpuRow {
    vendor: Vendor,
    /// `2`, or `2:0` for a MIG device. Each vendor's GPUs count from 0.
    index: String,
    uuid: String,
    pci: PciAddress,
    model: String,
    node: PathBuf,
    /// Indices, whether joined by NVLink, NVSwitch or XGMI.
    nvlink: Vec<String>,
    nearest_rdma: Option<String>,
    /// Inside a job that holds the GPU: its index in `gpushim/gpus`.
    allocated_as: Option<String>,
    /// Inside a job: whether it can be a peer.
    in_reach: Option<bool>,
}

#[derive(Serialize)]
struct RdmaRow {
    name: String,
    pci: Option<PciAddress>,
    node: Option<PathBuf>,
    ports: Vec<Port>,
    /// Why it cannot be given.
    obstacle: Option<String>,
}

#[derive(Serialize)]
struct InterfaceRow {
    name: String,
    up: bool,
    address: Option<String>,
    /// Set if the configuration offers the interface to containers.
    subnet: Option<String>,
}

#[derive(Serialize)]
struct CdiRow {
    name: String,
    file: PathBuf,
}

pub fn run(json: bool, config: &Config) -> Result<()> {
    let vendor = Vendor::of_node();
    // The rest of the node is worth showing when the driver is broken; the failure comes last.
    let ((gpus, driver), failure) = match vendor.read(config) {
        Ok(found) => (found, None),
        Err(error) => (Default::default(), Some(error)),
    };
    let fabric = Fabric::read(driver.as_ref(), config)?;
    let mut rows = gpu_rows(vendor, &gpus, &fabric, config);
    mark_job(&mut rows, &Inventory { vendor, gpus, ..Inventory::default() })?;
    let problems = driver.iter().filter_map(|driver| driver.failure.clone()).collect();
    let mut listing = Listing {
        driver: driver.map(|driver| driver.version),
        gpus: rows,
        rdma: rdma_rows(&fabric, config),
        interfaces: interface_rows(config)?,
        cdi: Vec::new(),
        problems,
    };
    if vendor != Vendor::Amd
        && let Ok((gpus, Some(driver))) = Vendor::Amd.read(config)
    {
        listing.gpus.extend(gpu_rows(
            Vendor::Amd,
            &gpus,
            &Fabric::read(Some(&driver), config)?,
            config,
        ));
    }
    let registry = Registry::load_all(&config.cdi_dirs);
    for (name, file) in registry.names() {
        match file {
            Ok(file) => listing.cdi.push(CdiRow { name: name.into(), file: file.path.clone() }),
            Err(conflict) => listing.problems.push(conflict.to_string()),
        }
    }
    listing.problems.extend(registry.problems().iter().map(ToString::to_string));

    if json { output::json(&listing) } else { print(listing) }?;
    failure.map_or(Ok(()), Err)
}

fn mark_job(rows: &mut [GpuRow], inventory: &Inventory) -> Result<()> {
    let caller = Container::new(Default::default(), "/".as_ref())?;
    let allocation = Allocation::of(&caller, None, inventory)?;
    if allocation.holder == Holder::Job {
        (0..)
            .zip(&mut *rows)
            .for_each(|(gpu, row)| row.in_reach = Some(allocation.reach.contains(&gpu)));
        for (gpu, label) in Numbering::of(allocation.gpus, &inventory.gpus).labels() {
            rows[gpu].allocated_as = Some(label);
        }
    }
    Ok(())
}

fn gpu_rows(vendor: Vendor, gpus: &[Gpu], fabric: &Fabric, config: &Config) -> Vec<GpuRow> {
    let pairs = pair(&fabric.gpu_places, &usable_rdma(fabric, config));
    let row = |(index, gpu @ Gpu { facts, node, .. }): (String, &Gpu)| GpuRow {
        vendor,
        index,
        uuid: facts.uuid.clone(),
        pci: facts.pci,
        model: facts.model.clone(),
        node: node.on_host().into(),
        nvlink: linked_to(gpu, gpus),
        allocated_as: None,
        in_reach: None,
        nearest_rdma: pairs.get(&facts.card).map(|(device, _)| device.name.clone()),
    };
    labels(gpus).into_iter().zip(gpus).map(row).collect()
}

fn rdma_rows(fabric: &Fabric, config: &Config) -> Vec<RdmaRow> {
    let rows = fabric.devices.iter().map(|device| RdmaRow {
        name: device.name.clone(),
        pci: device.place.address,
        node: device.node.as_ref().map(|node| node.path.clone()),
        ports: device.ports.clone(),
        obstacle: rdma_obstacle(device, config),
    });
    rows.collect()
}

fn interface_rows(config: &Config) -> Result<Vec<InterfaceRow>> {
    let rows = interfaces()?.into_iter().map(|interface| InterfaceRow {
        subnet: config.network_for(&interface.name).map(|listed| match &listed.addresses {
            Addresses::Subnet(subnet) => subnet.to_string(),
            Addresses::Ipam { plugin, .. } => format!("from {plugin}"),
        }),
        up: interface.up,
        address: interface.address.map(|address| address.to_string()),
        name: interface.name,
    });
    // A busy node has a veth without an address for every container.
    Ok(rows
        .filter(|row| row.name != "lo" && (row.address.is_some() || row.subnet.is_some()))
        .collect())
}

fn print(listing: Listing) -> Result<()> {
    fn or_dash(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or("-".into())
    }
    let title = listing.driver.map_or("GPUs".into(), |version| format!("GPUs (driver {version})"));
    let job = if listing.gpus.iter().any(|gpu| gpu.in_reach.is_some()) { "THIS JOB" } else { "" };
    let gpus = listing.gpus.into_iter().map(|gpu| {
        let nvlink = or_dash(Some(output::ranges(&gpu.nvlink)));
        let node = gpu.node.display().to_string();
        [
            gpu.index,
            gpu.uuid,
            gpu.pci.to_string(),
            gpu.model,
            node,
            nvlink,
            or_dash(gpu.nearest_rdma),
            match (gpu.allocated_as, gpu.in_reach) {
                (Some(index), _) => format!("allocated, as {index}"),
                (None, Some(true)) => "in reach".into(),
                (None, Some(false)) => "-".into(),
                (None, None) => String::new(),
            },
        ]
    });
    output::table(
        &title,
        ["INDEX", "UUID", "PCI", "MODEL", "NODE", "LINKED TO", "RDMA", job],
        gpus,
    )?;

    let rdma = listing.rdma.into_iter().map(|device| {
        let links = words::join(device.ports.iter().map(|port| port.link_layer), ",");
        let interfaces =
            words::join(device.ports.iter().filter_map(|port| port.interface.as_ref()), ",");
        let node = or_dash(device.node.as_ref().map(|node| node.display()));
        let state = device.obstacle.unwrap_or("active".into());
        [device.name, or_dash(device.pci), links, node, or_dash(Some(interfaces)), state]
    });
    output::table("RDMA devices", ["NAME", "PCI", "LINK", "NODE", "INTERFACE", "STATE"], rdma)?;

    let interfaces = listing.interfaces.into_iter().map(|interface| {
        let state = if interface.up { "up" } else { "down" };
        [
            interface.name,
            state.into(),
            or_dash(interface.address),
            interface.subnet.unwrap_or("not offered".into()),
        ]
    });
    output::table("Interfaces", ["NAME", "STATE", "ADDRESS", "CONTAINER SUBNET"], interfaces)?;

    let cdi =
        listing.cdi.into_iter().map(|device| [device.name, device.file.display().to_string()]);
    output::table("CDI devices", ["NAME", "FILE"], cdi)?;
    listing.problems.iter().try_for_each(|problem| output::line(&format!("warning: {problem}")))
}
