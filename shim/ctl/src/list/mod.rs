//! `gpushimctl list`: the devices on this host that a container can ask for.

mod listing;
mod print;

use anyhow::Result;
use gpushim::allocation::numbering::{Numbering, labels, linked_to};
use gpushim::allocation::{Allocation, Holder};
use gpushim::container::Container;
use gpushim::node::Inventory;
use gpushim::node::gpu::{Gpu, Vendor};
use gpushim::node::network::interfaces;
use gpushim::node::rdma::Fabric;
use gpushim::plan::pairing::pair;
use gpushim::plan::{rdma_obstacle, usable_rdma};
use gpushim_cdi::Registry;
use gpushim_config::{Addresses, Config};

use self::listing::{CdiRow, GpuRow, InterfaceRow, Listing, RdmaRow};
use crate::logging::OkOrLog;
use crate::output;

pub fn run(json: bool, config: &Config) -> Result<()> {
    let vendor = Vendor::of_node();
    // If the driver is broken, the rest of the host is still listed, and then the command fails.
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
    // A host with NVIDIA GPUs can have AMD GPUs as well.
    if vendor != Vendor::Amd
        && let Some((gpus, Some(driver))) = Vendor::Amd.read(config).ok_or_log("read the AMD GPUs")
    {
        let fabric = Fabric::read(Some(&driver), config)?;
        listing.gpus.extend(gpu_rows(Vendor::Amd, &gpus, &fabric, config));
    }
    let registry = Registry::load_all(&config.cdi_dirs);
    for (name, file) in registry.names() {
        match file {
            Ok(file) => listing.cdi.push(CdiRow { name: name.into(), file: file.path.clone() }),
            Err(conflict) => listing.problems.push(conflict.to_string()),
        }
    }
    listing.problems.extend(registry.problems().iter().map(ToString::to_string));

    if json {
        output::json(&listing)?;
    } else {
        print::listing(listing)?;
    }
    failure.map_or(Ok(()), Err)
}

/// If the caller is in a job, marks the GPUs that are allocated to it and those in its reach.
fn mark_job(rows: &mut [GpuRow], inventory: &Inventory) -> Result<()> {
    let caller = Container::new(Default::default(), "/".as_ref())?;
    let allocation = Allocation::of(&caller, None, inventory)?;
    if allocation.holder == Holder::Job {
        for (gpu, row) in rows.iter_mut().enumerate() {
            row.in_reach = Some(allocation.reach.contains(&gpu));
        }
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
    // Interfaces without an address are left out unless offered: a host has a veth per container.
    Ok(rows
        .filter(|row| row.name != "lo" && (row.address.is_some() || row.subnet.is_some()))
        .collect())
}
