//! AMD's GPUs, from the topology that KFD shows in sysfs.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_cdi::{ContainerEdits, DeviceNode};
use gpushim_config::{Config, PciAddress};
use gpushim_core::facts::gpu::{Driver, Gpu, Inventory};
use gpushim_core::facts::kfd;
use gpushim_core::facts::preparation::Preparation;
use gpushim_core::request::Purpose;
use gpushim_core::request::{Asked, Companion};
use gpushim_core::vendor::Vendor;
use gpushim_core::wire::inventory::GpuInfo;

use super::drm;
use super::pending::Pending;
use super::vendor_probe::VendorProbe;
use crate::system::device_node;
use crate::system::files::{attribute, names_in};

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";
const DEV: &str = "/dev";

pub struct Amd;

impl VendorProbe for Amd {
    fn is_loaded(&self) -> bool {
        Path::new(TOPOLOGY).exists()
    }

    fn awaits_driver(&self) -> bool {
        false
    }

    fn step_to_load_driver(&self) -> Option<Preparation> {
        None
    }

    fn inventory(&self, _: &Config, _: Purpose, _: &Pending) -> Result<Inventory> {
        tracing::debug!("probing AMD's GPUs in {TOPOLOGY}");
        if !self.is_loaded() {
            return Ok(Inventory::without_driver(Vendor::Amd));
        }
        let mut listed: Vec<_> =
            names_in(TOPOLOGY).iter().filter_map(|name| read_gpu(name)).collect();
        listed.sort_by_key(|info| (info.pci, info.order));
        // KFD hides a GPU that the caller's cgroup denies, but the PCI bus still lists it.
        let on_bus = names_in("/sys/bus/pci/drivers/amdgpu");
        let on_bus = on_bus.iter().filter_map(|name| PciAddress::parse(name));
        let functions = on_bus.chain(listed.iter().map(|info| info.pci));
        let cards: BTreeSet<_> = functions.map(PciAddress::first_function).collect();

        let dev = Path::new(DEV);
        let gpus = listed.into_iter().filter_map(|info| {
            let node = drm::open_node(dev, &format!("renderD{}", info.minor))?;
            let display = drm::display_nodes(dev, &info);
            Some(Gpu { info, node, caps: Vec::new(), display })
        });
        let kfd = device_node::read(dev, "kfd").context("ROCm needs it; reload amdgpu")?;
        let driver = Driver {
            version: attribute("/sys/module/amdgpu/version").unwrap_or("amdgpu".into()),
            control_nodes: vec![kfd],
            cards: cards.into_iter().collect(),
            ..Driver::default()
        };
        Ok(Inventory { vendor: Vendor::Amd, gpus: gpus.collect(), driver: Some(driver) })
    }

    fn every_gpu_node(&self, _: &Config) -> Vec<DeviceNode> {
        device_node::all_in(DEV.as_ref(), "dri")
    }

    fn companions(
        &self,
        _: &[Asked<Companion>],
        _: &Config,
        _: &Pending,
    ) -> Result<Option<Vec<ContainerEdits>>> {
        Ok(None)
    }

    fn lazy_control_nodes(&self, _: &Config, _: &Pending) -> Result<Vec<DeviceNode>> {
        Ok(Vec::new())
    }
}

/// Returns `None` for a topology node that is a processor, or that the caller may not read.
fn read_gpu(topology_node: &str) -> Option<GpuInfo> {
    let properties = attribute(Path::new(TOPOLOGY).join(topology_node).join("properties"))?;
    let mut info = kfd::parse_properties(topology_node.parse().ok()?, &properties)?;
    let product = attribute(format!("/sys/bus/pci/devices/{}/product_name", info.card));
    if let Some(product) = product.filter(|name| !name.is_empty()) {
        info.model = product;
    }
    let render = format!("renderD{}", info.minor);
    info.drm = names_in(format!("/sys/class/drm/{render}/device/drm"));
    info.drm.retain(|name| *name != render);
    Some(info)
}
