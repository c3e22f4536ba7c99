//! What can be read of the driver cheaply, and changes when a discovery goes stale.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpushim_cdi::listing;
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};

use super::{PROC, listed};
use crate::sys::{attribute, names_in};

/// Raised whenever discovery learns something new, so that an upgrade discovers again.
const FORMAT: u32 = 3;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(super) struct Stamp {
    format: u32,
    driver_root: PathBuf,
    kernel_driver: String,
    listed: Vec<PciAddress>,
    /// Inodes in sysfs, which a namesake does not inherit: the module's, and each GPU's link to its
    /// driver. A GPU takes the lowest free minor each time that it is bound.
    bindings: Vec<u64>,
    /// When a DRM node last came or went.
    drm_changed: Option<SystemTime>,
    /// The folder of each MIG compute instance, and its time: procfs hands an inode on at once.
    pub mig_instances: Vec<(PathBuf, SystemTime)>,
}

impl Stamp {
    /// `None` if no driver is loaded.
    pub fn read(config: &Config) -> Option<Self> {
        let kernel_driver = attribute(format!("{PROC}/version"))?;
        let bound = listing::list("/sys/bus/pci/drivers/nvidia".as_ref()).unwrap_or_default();
        let module = fs::metadata("/sys/module/nvidia").map(|module| module.ino());
        Some(Self {
            format: FORMAT,
            driver_root: config.driver_root.clone(),
            kernel_driver,
            listed: listed(),
            bindings: bound.iter().map(|entry| entry.inode).chain(module).collect(),
            drm_changed: modified("/dev/dri"),
            mig_instances: mig_instances(),
        })
    }
}

pub(super) fn modified(path: impl AsRef<Path>) -> Option<SystemTime> {
    path.as_ref().metadata().and_then(|found| found.modified()).ok()
}

fn mig_instances() -> Vec<(PathBuf, SystemTime)> {
    let within = |dir: PathBuf, prefix: &'static str| {
        let names = names_in(&dir).into_iter().filter(move |name| name.starts_with(prefix));
        names.map(move |name| dir.join(name))
    };
    within(Path::new(PROC).join("capabilities"), "gpu")
        .map(|gpu| gpu.join("mig"))
        // Most GPUs have no instances, and a folder with two links has no folders in it.
        .filter(|dir| dir.metadata().is_ok_and(|found| found.nlink() != 2))
        .flat_map(|dir| within(dir, "gi"))
        .flat_map(|instance| within(instance, "ci"))
        .filter_map(|dir| modified(&dir).map(|time| (dir, time)))
        .collect()
}
