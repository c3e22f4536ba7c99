//! NVIDIA's GPUs and driver: the facts that discovery records, joined to the live device nodes.

pub mod cache;
pub mod extras;
pub mod mps;
mod nodes;
mod stamp;

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::Mount;
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use self::cache::Known;
pub use self::nodes::Nodes;
use super::drm_nodes;
use super::gpu::{Driver, Gpu, GpuFacts};
use crate::sys::{attribute, can_open, can_read, names_in};

/// Where the kernel's driver describes itself.
pub const PROC: &str = "/proc/driver/nvidia";

/// What `gpushimctl` learns from NVML.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Discovery {
    pub version: String,
    /// In PCI order. A GPU that has MIG devices is listed as those.
    pub gpus: Vec<GpuFacts>,
    pub files: PackedFiles,
    /// Folders that change when a part of the driver is installed or removed.
    pub watched: Vec<PathBuf>,
    /// Why a GPU is left out, where one has failed.
    pub failure: Option<String>,
    /// A GPU is in MIG mode with no instances, and can leave it with no trace outside NVML.
    pub unsettled: bool,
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

/// `DriverFiles` as JSON. A create passes it on to the hook, and has no use for what it says.
pub type UnreadFiles = Box<RawValue>;

/// The driver's files, and what a plan needs to know of them.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PackedFiles {
    pub list: UnreadFiles,
    pub libraries: usize,
    pub programs: usize,
    /// The folders of `DriverFiles::data`.
    pub data_dirs: Vec<PathBuf>,
}

impl DriverFiles {
    pub fn pack(&self) -> Result<PackedFiles> {
        let dirs = self.data.iter().filter_map(|(path, _)| path.parent());
        Ok(PackedFiles {
            list: to_raw_value(self)?,
            libraries: self.libraries().count(),
            programs: self.programs.len(),
            data_dirs: dirs.map(PathBuf::from).collect(),
        })
    }

    pub fn libraries(&self) -> impl Iterator<Item = (&Path, &Library)> {
        self.libraries.iter().flat_map(|(dir, files)| files.iter().map(|file| (&**dir, file)))
    }
}

pub fn is_loaded() -> bool {
    Path::new(PROC).join("version").exists()
}

/// The GPUs that the kernel lists, in PCI order.
fn listed() -> Vec<PciAddress> {
    let names = names_in(format!("{PROC}/gpus"));
    let mut slots: Vec<_> = names.iter().filter_map(|name| PciAddress::parse(name)).collect();
    slots.sort();
    slots
}

/// As `listed`, without those that `NVreg_ExcludedGpus` keeps from everyone.
pub fn slots() -> Vec<PciAddress> {
    let is_excluded = |slot: &PciAddress| {
        let text = attribute(format!("{PROC}/gpus/{slot}/information")).unwrap_or_default();
        text.lines().any(|line| line.starts_with("GPU Excluded:") && line.ends_with("Yes"))
    };
    listed().into_iter().filter(|slot| !is_excluded(slot)).collect()
}

pub fn is_gpu_name(node: &str) -> bool {
    node.strip_prefix("nvidia").is_some_and(|minor| minor.parse::<u8>().is_ok())
}

pub(super) fn current(config: &Config) -> Result<(Vec<Gpu>, Option<Driver>)> {
    let nodes = Nodes::new(config);
    let Some(Known { discovery, slots, gpu_nodes }) = cache::load(config, &nodes)? else {
        return Ok((Vec::new(), None));
    };
    let mut gpus = Vec::with_capacity(gpu_nodes.len());
    for (facts, node) in discovery.gpus.into_iter().zip(gpu_nodes) {
        if !can_open(node.on_host()) {
            continue;
        }
        let caps = facts.mig.as_ref().map(|mig| nodes.of_mig_device(facts.minor, mig));
        let (caps, display) =
            (caps.transpose()?.unwrap_or_default(), drm_nodes(&nodes.dir, &facts));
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
        failure: discovery.failure,
    };
    Ok((gpus, Some(driver)))
}

/// The sockets of those of the driver's daemons that are running.
fn sockets(driver_root: &Path) -> Vec<Mount> {
    let mount = |path| Mount::bind(driver_root.join(path), Path::new("/").join(path), "ro");
    let mounts = ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket"].map(mount);
    mounts.into_iter().filter(|mount| mount.host_path.exists()).collect()
}
