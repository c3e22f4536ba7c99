//! The host's MPS control daemon. If there is none, CUDA silently runs without MPS, so gpushim checks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_config::Config;
use gpushim_core::container::Container;
use gpushim_core::facts::MpsDaemon;
use nix::libc::EPROTOTYPE;

use crate::system::files::is_same_file;

pub fn find(container: &Container, config: &Config) -> Result<MpsDaemon> {
    let (pipe_dir, shm_dir) = (&config.mps.pipe_dir, &config.mps.shm_dir);
    tracing::debug!("probing for an MPS daemon in {}", pipe_dir.display());
    let or_configure = format!("or set [mps] in {}", config.path.display());
    ensure!(
        listens(&pipe_dir.join("control")),
        "no MPS daemon listens in {}; start `nvidia-cuda-mps-control -d`, {or_configure}",
        pipe_dir.display()
    );
    // The default is in /tmp, where anyone could put a symbolic link to have its target mounted.
    let metadata = fs::symlink_metadata(pipe_dir)?;
    ensure!(metadata.is_dir(), "{} is a link; remove it, {or_configure}", pipe_dir.display());
    fs::metadata(shm_dir)
        .with_context(|| format!("{} is missing; make it, {or_configure}", shm_dir.display()))?;
    let shm = container.bundle.mount_at("/dev/shm").filter(|shm| shm.is_bind());
    Ok(MpsDaemon {
        uid: metadata.uid(),
        shares_shm: shm.is_some_and(|shm| is_same_file(&shm.source, shm_dir)),
    })
}

/// Connects with the wrong type of socket, so that the daemon never notices. The kernel answers
/// `EPROTOTYPE` if the socket is live, and another error for the file that a dead daemon leaves.
pub fn listens(socket: &Path) -> bool {
    match UnixDatagram::unbound().and_then(|probe| probe.connect(socket)) {
        Ok(()) => true,
        Err(error) => error.raw_os_error() == Some(EPROTOTYPE),
    }
}
