//! Plans for containers that are not known yet, from which `gpushimctl generate` makes CDI specs.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use gpushim_cdi::DeviceNode;
use gpushim_config::Config;

use super::driver::generic_mount;
use super::model::Plan;
use crate::facts::gpu::Inventory;
use crate::facts::numbering::Numbering;
use crate::facts::rdma::Fabric;

#[derive(Debug, Default)]
pub struct Catalog {
    /// What a container gets for each device name that it may ask for.
    pub devices: BTreeMap<String, Plan>,
    /// What a container gets once, whichever of the names it asks for.
    pub common: Plan,
}

impl Catalog {
    /// Offers each GPU by its index and its UUID, and all of them as `all`. The index or UUID of a GPU
    /// with MIG devices stands for all of those.
    pub fn of_gpus(inventory: &Inventory) -> Result<Self> {
        let mut catalog = Self::default();
        let Some(driver) = &inventory.driver else { return Ok(catalog) };
        if let Some(failure) = &driver.failure {
            bail!("{failure}");
        }
        for (gpu, label) in Numbering::of_host(&inventory.gpus).labels() {
            let gpu = &inventory.gpus[gpu];
            let card_index = label.split(':').next().unwrap_or_default();
            for name in [&label, card_index, &gpu.info.uuid, gpu.info.gpu_uuid(), "all"] {
                catalog.add(name, gpu.compute_nodes().chain(&gpu.display));
            }
        }
        let (common, table) = (&mut catalog.common, inventory.vendor.table());
        common.edits.device_nodes.clone_from(&driver.control_nodes);
        if table.injects_driver {
            common.driver = Some(generic_mount(driver, &inventory.gpus));
            common.edits.mounts.clone_from(&driver.sockets);
            // If the vendor's toolkit is installed too, its hook must not act on the image's "all".
            common.edits.env.push(format!("{}=void", table.request_variable));
        }
        Ok(catalog)
    }

    /// Offers each RDMA device by its name, and all of them as `all`.
    pub fn of_rdma_devices(fabric: &Fabric, config: &Config) -> Self {
        let mut catalog = Self::default();
        for device in fabric.devices.iter().filter(|device| config.rdma.includes(&device.name)) {
            if let Some(node) = &device.node {
                catalog.add(&device.name, [node]);
                catalog.add("all", [node]);
            }
        }
        catalog.common.edits.device_nodes.extend(fabric.connection_manager.clone());
        catalog
    }

    fn add<'a>(&mut self, name: &str, nodes: impl IntoIterator<Item = &'a DeviceNode>) {
        let listed = &mut self.devices.entry(name.into()).or_default().edits.device_nodes;
        for node in nodes {
            if !listed.contains(node) {
                listed.push(node.clone());
            }
        }
    }
}
