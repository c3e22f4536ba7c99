//! Reading the fingerprint that tells whether a cached discovery still fits the driver.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gpushim_config::Config;
use gpushim_core::wire::inventory::{FORMAT, Fingerprint};

use super::{driver_root, procfs};
use crate::log::PassOver;
use crate::system::files::{attribute, modified, names_in};

/// Returns `None` if the driver is not loaded.
pub fn read(config: &Config) -> Option<Fingerprint> {
    const BOUND_GPUS: &str = "/sys/bus/pci/drivers/nvidia";
    const MODULE: &str = "/sys/module/nvidia";
    let kernel_driver = attribute(format!("{}/version", procfs::DIR))?;
    let bound = fs::read_dir(BOUND_GPUS).pass_over(BOUND_GPUS).into_iter().flatten().flatten();
    let module = fs::metadata(MODULE).pass_over(MODULE).map(|module| module.ino());
    let driver_root = driver_root::of(config);
    Some(Fingerprint {
        format: FORMAT,
        driver_root: driver_root.into(),
        kernel_driver,
        listed: procfs::listed(),
        bindings: bound.map(|entry| entry.ino()).chain(module).collect(),
        drm_changed: modified("/dev/dri"),
        fabric_manager_changed: modified(driver_root.join("run/nvidia-fabricmanager")),
        mig_instances: mig_instances(),
    })
}

fn mig_instances() -> Vec<(PathBuf, SystemTime)> {
    let within = |dir: PathBuf, prefix: &'static str| {
        let names = names_in(&dir).into_iter().filter(move |name| name.starts_with(prefix));
        names.map(move |name| dir.join(name))
    };
    within(Path::new(procfs::DIR).join("capabilities"), "gpu")
        .flat_map(|gpu| within(gpu.join("mig"), "gi"))
        .flat_map(|instance| within(instance, "ci"))
        .filter_map(|dir| modified(&dir).map(|time| (dir, time)))
        .collect()
}
