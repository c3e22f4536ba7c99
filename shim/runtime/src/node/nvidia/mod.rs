//! NVIDIA's GPUs and driver: the facts that discovery records, joined to the live device nodes.

pub mod cache;
pub mod extras;
pub mod mps;
mod nodes;

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::Mount;
use gpushim_config::Config;
use serde::{Deserialize, Serialize};

pub use self::nodes::Nodes;
use super::gpu::{Driver, Gpu, GpuFacts};
use super::{can_open, can_read, drm_nodes, live_node};

/// Where the kernel's driver describes itself.
pub const PROC: &str = "/proc/driver/nvidia";

/// What `gpushimctl` learns from NVML.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Discovery {
    pub version: String,
    /// In PCI order. A GPU that has MIG devices is listed as those.
    pub gpus: Vec<GpuFacts>,
    pub files: DriverFiles,
    /// Folders that change when a part of the driver is installed or removed.
    pub watched: Vec<PathBuf>,
}

/// The driver's user-space half.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct DriverFiles {
    /// By their folder on the host.
    pub libraries: Vec<(PathBuf, Vec<Library>)>,
    pub programs: Vec<PathBuf>,
    /// Files that programs look for at a fixed path in the container.
    pub data: Vec<(PathBuf, Content)>,
}

/// A file's name, and its soname where that differs.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Library(pub String, pub Option<String>);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// That of this file on the host.
    File(PathBuf),
    Text(String),
}

impl DriverFiles {
    pub fn libraries(&self) -> impl Iterator<Item = (&Path, &Library)> {
        self.libraries.iter().flat_map(|(dir, files)| files.iter().map(|file| (&**dir, file)))
    }
}

pub fn is_loaded() -> bool {
    Path::new(PROC).join("version").exists()
}

pub fn is_gpu_name(node: &str) -> bool {
    node.strip_prefix("nvidia").is_some_and(|minor| minor.parse::<u8>().is_ok())
}

fn node_name(gpu: &GpuFacts) -> String {
    format!("nvidia{}", gpu.minor)
}

pub(super) fn current(config: &Config) -> Result<(Vec<Gpu>, Option<Driver>)> {
    let Some((discovery, slots)) = cache::load(config)? else { return Ok((Vec::new(), None)) };
    let nodes = Nodes::new(config);
    let mut gpus = Vec::new();
    for facts in discovery.gpus {
        let node = live_node(&nodes.dir, &node_name(&facts))?;
        if !can_open(node.on_host()) {
            continue;
        }
        let (caps, display) = match &facts.mig {
            Some(mig) => (nodes.of_mig_device(facts.minor, mig)?, Vec::new()),
            None => {
                let device = format!("/sys/bus/pci/devices/{}", facts.pci);
                (Vec::new(), drm_nodes(&nodes.dir, device.as_ref()))
            }
        };
        if caps.iter().all(|cap| can_read(cap.on_host())) {
            gpus.push(Gpu { facts, node, caps, display });
        }
    }
    let driver = Driver {
        version: discovery.version,
        files: discovery.files,
        control_nodes: nodes.control()?,
        sockets: sockets(&config.driver_root),
        slots,
    };
    Ok((gpus, Some(driver)))
}

/// The sockets of those of the driver's daemons that are running.
fn sockets(driver_root: &Path) -> Vec<Mount> {
    let mount = |path| Mount::bind(driver_root.join(path), Path::new("/").join(path), "ro");
    let mounts = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"].map(mount);
    mounts.into_iter().filter(|mount| mount.host_path.exists()).collect()
}
