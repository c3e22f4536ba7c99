//! One vendor's GPUs and driver.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use gpushim_cdi::{DeviceNode, Mount};
use gpushim_config::{GpuSelector, PciAddress};

use crate::vendor::Vendor;
use crate::wire::driver::DriverFiles;
use crate::wire::inventory::GpuInfo;

/// GPUs, as indices into `Inventory::gpus`. They iterate in PCI order.
pub type GpuSet = BTreeSet<usize>;

#[derive(Clone, Debug)]
pub struct Inventory {
    pub vendor: Vendor,
    /// The GPUs that the caller can open, in PCI order.
    pub gpus: Vec<Gpu>,
    /// `None` if the driver is not loaded.
    pub driver: Option<Driver>,
}

/// A whole card, a MIG device or an AMD partition.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub info: GpuInfo,
    pub node: DeviceNode,
    /// The device nodes that a MIG device needs in addition to its parent's.
    pub caps: Vec<DeviceNode>,
    /// Its other device nodes in `/dev/dri`, for graphics and video.
    pub display: Vec<DeviceNode>,
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub version: String,
    pub files: DriverFiles,
    /// The stored copy of the driver that `files` are in, if there is one.
    pub store: Option<PathBuf>,
    /// Only the stored copy still has this version's files.
    pub is_uninstalled: bool,
    pub control_nodes: Vec<DeviceNode>,
    /// The sockets of those of the driver's daemons that are running.
    pub sockets: Vec<Mount>,
    /// Every card that the driver offers, in PCI order, whether or not the caller can open it.
    pub cards: Vec<PciAddress>,
    /// Why a GPU is left out, if one has failed.
    pub failure: Option<String>,
    /// Why the GPUs cannot use their NVSwitch fabric, if they have one and cannot.
    pub fabric_fault: Option<String>,
}

impl Gpu {
    /// The device nodes without which it cannot compute.
    pub fn compute_nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        std::iter::once(&self.node).chain(&self.caps)
    }
}

impl Inventory {
    pub fn without_driver(vendor: Vendor) -> Self {
        Self { vendor, gpus: Vec::new(), driver: None }
    }

    pub fn loaded_driver(&self) -> Result<&Driver> {
        self.driver.as_ref().with_context(|| {
            format!(
                "no {} driver is loaded on this host; load it, or run the container on a host with GPUs",
                self.vendor
            )
        })
    }

    pub fn matching(&self, test: impl Fn(&Gpu) -> bool) -> GpuSet {
        (0..self.gpus.len()).filter(|index| test(&self.gpus[*index])).collect()
    }

    /// Whether the host has a card that the caller cannot open.
    pub fn hides_cards(&self) -> bool {
        let open = self.gpus.chunk_by(|a, b| a.info.card == b.info.card).count();
        self.driver.as_ref().is_some_and(|driver| open < driver.cards.len())
    }

    /// The name of what links `gpu` to other GPUs, such as NVLink.
    pub fn link_name(&self, gpu: &Gpu) -> &'static str {
        let table = self.vendor.table();
        if gpu.info.domain.is_some() { table.link_domain } else { table.link }
    }

    /// The GPUs that have fewer links to an NVSwitch than another of their model, with that count.
    pub fn with_links_down(&self) -> impl Iterator<Item = (usize, usize)> {
        let whole = self.gpus.iter().map(|gpu| &gpu.info).enumerate();
        whole.filter(|(_, gpu)| gpu.mig.is_none()).filter_map(|(index, gpu)| {
            let alike = self.gpus.iter().filter(|other| other.info.model == gpu.model);
            let usual = alike.map(|other| other.info.links_to_switch).max()?;
            (gpu.links_to_switch < usual).then_some((index, usual))
        })
    }

    /// Why a GPU is left out, if one has failed.
    pub fn failure(&self) -> Option<&str> {
        self.driver.as_ref()?.failure.as_deref()
    }

    pub fn check_none_failed(&self) -> Result<()> {
        let Some(failure) = self.failure() else { return Ok(()) };
        bail!("{failure}; meanwhile, name the other GPUs by UUID or PCI address")
    }

    /// While a failed GPU is left out, refuses an index, because it could name the wrong GPU, and a
    /// name that no working GPU has.
    pub fn check_unambiguous(&self, selector: &GpuSelector) -> Result<()> {
        let has_uuid = |gpu: &Gpu, prefix: &str| {
            [&gpu.info.uuid, gpu.info.gpu_uuid()].iter().any(|uuid| uuid_starts_with(uuid, prefix))
        };
        let names_working_gpu = self.gpus.iter().any(|gpu| match selector {
            GpuSelector::Indices(..) | GpuSelector::Mig(..) => false,
            GpuSelector::Pci(address) => gpu.info.pci == *address,
            GpuSelector::UuidPrefix(prefix)
            | GpuSelector::MigUuidPrefix(prefix)
            | GpuSelector::MigInstance { gpu_uuid: prefix, .. } => has_uuid(gpu, prefix),
        });
        if names_working_gpu { Ok(()) } else { self.check_none_failed() }
    }
}

/// `prefix` comes from a selector, and so lacks the leading `GPU-` or `MIG-`.
pub fn uuid_starts_with(uuid: &str, prefix: &str) -> bool {
    let digits = uuid.split_once('-').map_or(uuid, |(_, digits)| digits);
    digits.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}
