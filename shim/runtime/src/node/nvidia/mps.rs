//! The host's MPS control daemon. CUDA runs on without one in silence, so it is looked for here.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_config::Config;
use nix::libc::EPROTOTYPE;

use crate::container::Container;
use crate::sys::is_same_file;

#[derive(Clone, Debug)]
pub struct Daemon {
    /// A daemon that is not root's serves its own user alone.
    pub uid: u32,
    /// The container has the daemon's shared memory already.
    pub shares_shm: bool,
}

#[inline(never)]
pub fn find(container: &Container, config: &Config) -> Result<Daemon> {
    let (pipe_dir, shm_dir) = (&config.mps.pipe_dir, &config.mps.shm_dir);
    let remedy = |what: String| format!("{what}, or set [mps] in {}", config.path.display());
    ensure!(
        listens(&pipe_dir.join("control")),
        remedy(format!(
            "no MPS daemon listens in {}; start `nvidia-cuda-mps-control -d`",
            pipe_dir.display()
        ))
    );
    // Anyone can put a link at the default path, and we would mount what it leads to.
    let folder = fs::symlink_metadata(pipe_dir)?;
    ensure!(folder.is_dir(), remedy(format!("{} is a link; remove it", pipe_dir.display())));
    fs::metadata(shm_dir)
        .with_context(|| remedy(format!("{} is missing; make it", shm_dir.display())))?;
    let shm = container.bundle.mount_at("/dev/shm").filter(|shm| shm.is_bind());
    Ok(Daemon {
        uid: folder.uid(),
        shares_shm: shm.is_some_and(|shm| is_same_file(&shm.source, shm_dir)),
    })
}

/// A datagram cannot reach the daemon's kind of socket, so this disturbs nothing, and the kernel's
/// refusal tells a live socket from the file that a dead daemon leaves.
pub fn listens(socket: &Path) -> bool {
    match UnixDatagram::unbound().and_then(|probe| probe.connect(socket)) {
        Ok(()) => true,
        Err(error) => error.raw_os_error() == Some(EPROTOTYPE),
    }
}
