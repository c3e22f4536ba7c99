//! A GPU of either vendor: a whole card, a MIG device, or an AMD partition.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use gpushim_cdi::{DeviceNode, Mount, QualifiedName};
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};

use super::nvidia::PackedFiles;
use super::{amd, live_node, nvidia};
use crate::sys::names_in;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

impl Vendor {
    pub const ALL: [Self; 2] = [Self::Nvidia, Self::Amd];

    /// The one whose GPUs a request means where it does not say. An AMD GPU beside NVIDIA's is most
    /// often the processor's own.
    pub fn of_node() -> Self {
        if !nvidia::is_loaded() && amd::is_loaded() { Self::Amd } else { Self::Nvidia }
    }

    /// The variable that hides GPUs from this vendor's compute library.
    pub fn visible_devices(self) -> &'static str {
        match self {
            Self::Nvidia => "CUDA_VISIBLE_DEVICES",
            Self::Amd => "ROCR_VISIBLE_DEVICES",
        }
    }

    /// What joins `gpu` to the GPUs that it is linked to.
    pub fn link_name(self, gpu: &GpuFacts) -> &'static str {
        match self {
            Self::Amd => "XGMI",
            Self::Nvidia if gpu.domain.is_some() => "NVSwitch",
            Self::Nvidia => "NVLink",
        }
    }

    /// The CDI kind of its own toolkit, and the resource name of its device plugin.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Nvidia => "nvidia.com/gpu",
            Self::Amd => "amd.com/gpu",
        }
    }

    /// The one whose `kind` this is.
    pub fn of_kind(kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|vendor| vendor.kind() == kind)
    }

    /// The one whose domain a CDI name is in, as `k8s.device-plugin.nvidia.com/gpu=0` is NVIDIA's.
    pub fn behind(name: &QualifiedName) -> Option<Self> {
        let domain = name.vendor().rsplit('.').take(2);
        Self::ALL
            .into_iter()
            .find(|vendor| vendor.kind().trim_end_matches("/gpu").rsplit('.').eq(domain.clone()))
    }

    /// The vendor whose GPUs these character devices give, if they give any.
    pub fn of_nodes<'a>(nodes: impl Iterator<Item = (&'a PathBuf, i64, i64)>) -> Option<Self> {
        let (mut kfd, mut render) = (false, false);
        for (path, major, minor) in nodes {
            if Self::Nvidia.is_gpu_node(major, minor) {
                return Some(Self::Nvidia);
            }
            kfd |= path.ends_with("kfd");
            render |= Self::Amd.is_gpu_node(major, minor);
        }
        (kfd && render).then_some(Self::Amd)
    }

    pub fn is_gpu_node(self, major: i64, minor: i64) -> bool {
        match self {
            // The top two minors are nvidia-modeset and nvidiactl.
            Self::Nvidia => major == 195 && minor < 254,
            Self::Amd => major == 226 && minor >= 128,
        }
    }

    /// The nodes of all its GPUs. A confined caller can learn nothing else of most of them.
    pub fn every_node(self, config: &Config) -> Vec<DeviceNode> {
        let dev = if self == Self::Nvidia { nvidia::Nodes::new(config).dir } else { "/dev".into() };
        let within = |dir: &'static str| {
            names_in(dev.join(dir)).into_iter().map(move |name| format!("{dir}/{name}"))
        };
        let gpus = names_in(&dev).into_iter().filter(|name| nvidia::is_gpu_name(name));
        let names =
            gpus.chain(within("nvidia-caps")).filter(|_| self == Self::Nvidia).chain(within("dri"));
        names.filter_map(|name| live_node(&dev, &name).ok()).collect()
    }

    /// The GPUs that the caller can open, in PCI order, and the driver, if one is loaded.
    pub fn read(self, config: &Config) -> Result<(Vec<Gpu>, Option<Driver>)> {
        match self {
            Self::Nvidia => nvidia::current(config),
            Self::Amd => amd::current(),
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct GpuFacts {
    pub uuid: String,
    pub pci: PciAddress,
    /// The card's own address. AMD's partitions have functions that are not on the bus.
    pub card: PciAddress,
    pub model: String,
    /// The minor of its node. It says nothing about the GPU's index.
    pub minor: u32,
    /// Sorts GPUs as the vendor's compute library counts them.
    pub order: u32,
    /// For each NVLink that ends at a GPU, that GPU.
    pub links: Vec<PciAddress>,
    pub links_to_switch: usize,
    /// Shared by the GPUs that NVSwitch or an XGMI hive joins, each to every other.
    pub domain: Option<u64>,
    /// The names of its other nodes in `/dev/dri`.
    pub drm: Vec<String>,
    pub mig: Option<Mig>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Mig {
    pub gpu_uuid: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// The minors of the `nvidia-caps` nodes of the two instances.
    pub caps: [u32; 2],
}

impl GpuFacts {
    /// MIG devices have no links to use.
    pub fn is_linked_to(&self, other: &Self) -> bool {
        let same_domain = self.domain.is_some() && self.domain == other.domain;
        (self.mig.is_none() && other.mig.is_none() && self.order != other.order)
            && (same_domain || self.links.contains(&other.pci))
    }

    /// The UUID of the whole GPU.
    pub fn gpu_uuid(&self) -> &str {
        self.mig.as_ref().map_or(&self.uuid, |mig| &mig.gpu_uuid)
    }
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub facts: GpuFacts,
    pub node: DeviceNode,
    /// The nodes that a MIG device needs beside its parent's.
    pub caps: Vec<DeviceNode>,
    /// Its other nodes in `/dev/dri`, for graphics and video.
    pub display: Vec<DeviceNode>,
}

impl Gpu {
    /// The nodes without which it cannot compute.
    pub fn compute_nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        std::iter::once(&self.node).chain(&self.caps)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub version: String,
    /// AMD's user-space half comes with the image, so it has none.
    pub files: PackedFiles,
    pub control_nodes: Vec<DeviceNode>,
    pub sockets: Vec<Mount>,
    /// Every card that the kernel lists, in PCI order, whoever can open it.
    pub slots: Vec<PciAddress>,
    /// Why a GPU is left out, where one has failed.
    pub failure: Option<String>,
}
