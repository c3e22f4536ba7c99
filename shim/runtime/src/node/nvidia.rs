//! NVIDIA's GPUs and driver: the facts that discovery records, joined to the live device nodes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::{DeviceNode, Mount};
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};

use super::{cache, can_open, live_node};

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// What `gpushimctl` learns from NVML.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Discovery {
    pub version: String,
    /// In PCI order.
    pub gpus: Vec<GpuFacts>,
    pub files: DriverFiles,
    /// Folders that change when a part of the driver is installed or removed.
    pub watched: Vec<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct GpuFacts {
    pub uuid: String,
    pub pci: PciAddress,
    pub model: String,
    /// The N of `/dev/nvidiaN`. It says nothing about the GPU's index.
    pub minor: u32,
    /// The GPUs that its links end at.
    pub nvlink: Vec<PciAddress>,
    pub nvswitch: bool,
}

impl GpuFacts {
    pub fn node_name(&self) -> String {
        format!("nvidia{}", self.minor)
    }

    pub fn is_linked_to(&self, other: &Self) -> bool {
        self.pci != other.pci
            && (self.nvswitch && other.nvswitch || self.nvlink.contains(&other.pci))
    }
}

/// Host paths of the driver's user-space half.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct DriverFiles {
    pub libraries: Vec<Library>,
    pub programs: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Library {
    pub path: PathBuf,
    /// The other names that it is loaded by.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub facts: GpuFacts,
    pub node: DeviceNode,
}

#[derive(Clone, Debug, Default)]
pub struct Driver {
    pub version: String,
    pub files: DriverFiles,
    pub control_nodes: Vec<DeviceNode>,
    pub sockets: Vec<Mount>,
    /// Every GPU that the kernel lists, in PCI order, whoever can open it.
    pub slots: Vec<PciAddress>,
}

pub fn is_gpu_node(major: i64, minor: i64) -> bool {
    // The top two minors are nvidia-modeset and nvidiactl.
    major == 195 && minor < 254
}

/// Where the driver's nodes are on the host.
pub fn dev_dir(config: &Config) -> PathBuf {
    let own = config.driver_root.join("dev");
    if own.join("nvidiactl").exists() { own } else { "/dev".into() }
}

/// The GPUs that the caller can open, and the driver, if one is loaded.
pub fn current(config: &Config) -> Result<(Vec<Gpu>, Option<Driver>)> {
    let Some((discovery, slots)) = cache::load(config)? else { return Ok((Vec::new(), None)) };
    let dev = dev_dir(config);
    let gpus = (discovery.gpus.into_iter())
        .filter(|facts| can_open(&dev.join(facts.node_name())))
        .map(|facts| Ok(Gpu { node: live_node(&dev, &facts.node_name())?, facts }))
        .collect::<Result<_>>()?;

    // The uvm major changes each time the module loads, so no number is ever cached.
    let required = ["nvidiactl", "nvidia-uvm"].map(|name| {
        live_node(&dev, name).context("CUDA needs a node that `nvidia-modprobe -u -c0` makes")
    });
    let optional = ["nvidia-uvm-tools", "nvidia-modeset"].map(|name| live_node(&dev, name));
    let control_nodes = required.into_iter().chain(optional.into_iter().filter(Result::is_ok));
    let driver = Driver {
        version: discovery.version,
        files: discovery.files,
        control_nodes: control_nodes.collect::<Result<_>>()?,
        sockets: sockets(&config.driver_root),
        slots,
    };
    Ok((gpus, Some(driver)))
}

/// The sockets of those of the driver's daemons that are running.
fn sockets(driver_root: &Path) -> Vec<Mount> {
    let mount = |path: &str| Mount {
        host_path: driver_root.join(path),
        container_path: Path::new("/").join(path),
        options: ["bind", "ro", "nosuid", "nodev", "noexec", "private"].map(String::from).into(),
        fs_type: Some("bind".into()),
    };
    let mounts = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"].map(mount);
    mounts.into_iter().filter(|mount| mount.host_path.exists()).collect()
}
