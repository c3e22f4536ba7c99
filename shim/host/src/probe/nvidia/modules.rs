//! Whether NVIDIA's kernel modules can be loaded, and whether that is worth trying.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use gpushim_config::Config;

use super::driver_root;
use crate::log::PassOver;
use crate::state;
use crate::system::files::modified;
use crate::system::programs::trusted_program_in;

/// Finds `nvidia-modprobe` or `modprobe`, in the driver's root or else the host's.
pub fn find_loader(program: &str, config: &Config) -> Option<PathBuf> {
    let roots = [driver_root::of(config), Path::new("/")];
    let dirs = roots.iter().flat_map(|root| ["usr/bin", "usr/sbin", "sbin"].map(|d| root.join(d)));
    trusted_program_in(dirs, program)
}

/// Whether the host shows a sign of NVIDIA's driver, loaded or not.
pub(super) fn is_installed() -> bool {
    const SIGNS: [&str; 6] = [
        "/usr/bin/nvidia-modprobe",
        "/usr/bin/nvidia-smi",
        "/usr/local/nvidia",
        "/home/kubernetes/bin/nvidia",
        "/run/current-system/sw/bin/nvidia-smi",
        "/run/nvidia",
    ];
    SIGNS.iter().any(|path| Path::new(path).exists())
}

/// A file whose modification time says when this caller last tried to load `nvidia-modeset`.
pub fn modeset_marker() -> Result<PathBuf> {
    Ok(state::dir()?.join("modeset-tried"))
}

/// A compute-only driver has no `nvidia-modeset`, and trying to load it at every start would be slow.
/// So it is tried once after each discovery.
pub(super) fn should_load_modeset(
    dev_dir: &Path,
    discovered_at: SystemTime,
    config: &Config,
) -> bool {
    let last_try = || modified(modeset_marker().pass_over("the state directory")?);
    !dev_dir.join("nvidia-modeset").exists()
        && find_loader("nvidia-modprobe", config).is_some()
        && last_try().is_none_or(|tried_at| tried_at < discovered_at)
}
