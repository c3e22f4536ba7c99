//! Choosing the directory tree that the driver is installed in.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_config::Config;

use super::procfs;
use crate::log::PassOver;
use crate::system::trust;

const HOST: &str = "/";
/// The GPU Operator's driver container mounts its root here once it has loaded the module.
const OPERATOR: &str = "/run/nvidia/driver";

/// `driver_root`, except that the Operator's root replaces `/` when the loaded driver is only there.
pub fn of(config: &Config) -> &Path {
    let is_operators = config.driver_root == Path::new(HOST)
        && Path::new(OPERATOR).exists()
        && operator_has_driver().pass_over(format_args!("cannot use {OPERATOR}")) == Some(true);
    if is_operators { Path::new(OPERATOR) } else { &config.driver_root }
}

/// Whether the Operator's root has the loaded driver and the host does not. Fails if it has, but
/// cannot be trusted.
pub fn operator_has_driver() -> Result<bool> {
    let Some(version) = procfs::version() else { return Ok(false) };
    let (Some(nvml), None) = (nvml_in(OPERATOR, &version), nvml_in(HOST, &version)) else {
        return Ok(false);
    };
    let operator = Path::new(OPERATOR);
    trust::check_root_only(Path::new(HOST), operator)?;
    trust::check_root_only(operator, &nvml)?;
    // Root runs module loaders from these directories, and takes device nodes from the last.
    for dir in ["usr/bin", "usr/sbin", "sbin", "dev"] {
        if operator.join(dir).exists() {
            trust::check_root_only(operator, Path::new(dir))?;
        }
    }
    Ok(true)
}

/// The path of NVML below `root`. Every start may come here, so only packages' directories are tried.
fn nvml_in(root: &str, version: &str) -> Option<PathBuf> {
    let multiarch = format!("usr/lib/{ARCH}-linux-gnu");
    let dirs =
        [&multiarch, &format!("{multiarch}/nvidia/current"), "usr/lib64", "usr/lib", "lib64"];
    let paths = dirs.map(|dir| Path::new(dir).join(format!("libnvidia-ml.so.{version}")));
    paths.into_iter().find(|path| Path::new(root).join(path).exists())
}
