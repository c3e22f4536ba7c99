//! What this node has. Only what NVML must be asked is cached; the rest is read fresh.

mod amd;
pub mod gpu;
pub mod network;
pub mod nvidia;
pub mod pci;
pub mod rdma;
mod topology;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use gpushim_cdi::{ContainerEdits, DeviceNode};
use gpushim_config::{Config, GpuSelector, Gpus, Net};
use nix::unistd::{AccessFlags, access};

use self::gpu::{Driver, Gpu, GpuFacts, Vendor};
use self::network::Network;
use self::nvidia::{Nodes, extras, mps};
use self::rdma::Fabric;
use crate::container::Container;
use crate::request::Request;
use crate::specs::SpecDevices;
use crate::sys::{can_open, memlock_ceiling};

#[derive(Debug, Default)]
pub struct Inventory {
    /// A container gets the GPUs of one vendor.
    pub vendor: Vendor,
    /// The GPUs that the caller can open, in PCI order.
    pub gpus: Vec<Gpu>,
    /// `None` where it is not loaded.
    pub driver: Option<Driver>,
    /// The request needs that driver, and it is not loaded.
    pub lacks_nvidia_driver: bool,
    /// Where the tasks of a step share the container: the nodes of every GPU, open to us or not.
    pub every_node: Vec<DeviceNode>,
    /// What the node has for each of `Request::extras`.
    pub extras: Vec<ContainerEdits>,
    pub mps: Option<mps::Daemon>,
    pub fabric: Fabric,
    pub network: Network,
    /// The highest memlock limit that the caller can give.
    pub memlock: u64,
    /// The container's root filesystem cannot be written, even before it is started.
    pub root_is_read_only: bool,
}

impl Inventory {
    /// Reads the parts of the node that a request depends on. A fault in any other cannot stop it.
    pub fn current(
        request: &Request,
        specs: &SpecDevices,
        container: &Container,
        config: &Config,
    ) -> Result<Self> {
        let mut inventory = Self::default();
        let vendor = vendor_needed(request, specs, container);
        if let Some(vendor) = vendor {
            inventory.vendor = vendor;
            (inventory.gpus, inventory.driver) = vendor.read(config)?;
            inventory.lacks_nvidia_driver = vendor == Vendor::Nvidia && inventory.driver.is_none();
            if container.is_shared_by_tasks() {
                inventory.every_node = vendor.every_node(config);
            }
            inventory.root_is_read_only = access(&container.root, AccessFlags::W_OK)
                .is_err_and(|error| error != nix::Error::ENOENT);
        }
        if vendor == Some(Vendor::Nvidia) && inventory.driver.is_some() {
            let nodes = Nodes::new(config);
            for asked in &request.extras {
                inventory.extras.push(
                    extras::read(&asked.value, &nodes, config)
                        .with_context(|| asked.to_string())?,
                );
            }
            let daemon =
                |asked: &_| mps::find(container, config).with_context(|| format!("{asked}"));
            inventory.mps = request.mps.as_ref().map(daemon).transpose()?;
        }
        let rdma = request.rdma_or_default(config, vendor.is_some()).is_some();
        if rdma || request.vendor_rdma.is_some() {
            inventory.fabric = Fabric::read(inventory.driver.as_ref(), config)?;
            // What the first task cannot open, another may.
            inventory
                .fabric
                .devices
                .iter_mut()
                .for_each(|device| device.open |= container.is_shared_by_tasks());
            inventory.memlock = memlock_ceiling()?;
        }
        if rdma && !inventory.fabric.devices.is_empty()
            || inventory.fabric.exclusive
            || request.net.as_ref().is_some_and(|net| net.value != Net::None)
        {
            inventory.network = Network::read(container, config)?;
        }
        Ok(inventory)
    }

    /// Why a GPU is left out, where one has failed.
    pub fn failure(&self) -> Option<&str> {
        self.driver.as_ref()?.failure.as_deref()
    }

    /// With a GPU left out, an index would name its neighbour.
    pub fn check_countable(&self, selector: &GpuSelector) -> Result<()> {
        match selector {
            GpuSelector::Indices(..) | GpuSelector::Mig(..) => self.check_none_failed(),
            _ => Ok(()),
        }
    }

    pub fn check_none_failed(&self) -> Result<()> {
        let Some(failure) = self.failure() else { return Ok(()) };
        bail!("{failure}; until then, name the others by UUID or PCI address")
    }
}

/// Whose GPUs the container is to have, if anyone's.
fn vendor_needed(request: &Request, specs: &SpecDevices, container: &Container) -> Option<Vendor> {
    let unnamed =
        request.held_gpus || request.gpus.as_ref().is_some_and(|gpus| gpus.value != Gpus::None);
    (request.vendor.or(specs.vendor).or_else(|| container.own_gpu_vendor()))
        .or_else(|| unnamed.then(Vendor::of_node))
}

/// The node at `/dev/name`, with the live numbers of the one in `dev_dir`.
fn live_node(dev_dir: &Path, name: &str) -> Result<DeviceNode> {
    live_node_and_group(dev_dir, name).map(|(node, _)| node)
}

/// As `live_node`, with the group that others must be in to open it.
fn group_node(dev_dir: &Path, name: &str) -> Result<DeviceNode> {
    live_node_and_group(dev_dir, name).map(|(node, gid)| DeviceNode { gid, ..node })
}

fn live_node_and_group(dev_dir: &Path, name: &str) -> Result<(DeviceNode, Option<u32>)> {
    let host_path = (dev_dir.as_os_str() != "/dev").then(|| dev_dir.join(name));
    let path = ["/dev/", name].concat().into();
    let mut node = DeviceNode { path, host_path, ..DeviceNode::default() };
    let guarded = node.read_live()?.filter(|found| found.mode() & 0o066 == 0o060);
    Ok((node, guarded.map(|found| found.gid())))
}

/// Those of a GPU's other nodes that the caller can open.
fn drm_nodes(dev_dir: &Path, gpu: &GpuFacts) -> Vec<DeviceNode> {
    let nodes =
        gpu.drm.iter().filter_map(|name| group_node(dev_dir, &["dri/", name].concat()).ok());
    nodes.filter(|node| can_open(node.on_host())).collect()
}
