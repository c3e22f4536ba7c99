//! Asking the NVIDIA driver what it has. This is the only code that loads a vendor's library.

mod data;
mod files;
mod gpus;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use gpushim::node::nvidia::Discovery;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use self::files::DriverRoot;

pub fn run(driver_root: &Path) -> Result<Discovery> {
    let root = DriverRoot::open(driver_root)?;
    let library = root.library("libnvidia-ml.so.1")?;
    let nvml =
        Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
            NvmlError::LibRmVersionMismatch => anyhow!(
                "{} does not match the kernel's driver; reboot, or reload the driver",
                library.display()
            ),
            error => anyhow!("NVML in {}: {error}; check `nvidia-smi`", library.display()),
        })?;
    let version = nvml.sys_driver_version().context("NVML gives no driver version")?;
    let (files, watched) = root.files(&version)?;
    Ok(Discovery { version, files: files.pack()?, watched, ..gpus::read(&nvml)? })
}
