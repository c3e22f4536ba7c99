//! The host's MPS control daemon. If there is none, CUDA silently runs without MPS, so gpushim checks.

use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpushim_config::Config;
use gpushim_core::container::Container;
use gpushim_core::facts::{MpsDaemon, MpsDir};
use nix::libc::EPROTOTYPE;

use crate::system::files::is_same_file;
use crate::system::trust::{MountSource, mount_source};

const SOCKET: &str = "control";

pub fn find(container: &Container, config: &Config) -> Result<MpsDaemon> {
    let (pipe_dir, shm_dir) = (&config.mps.pipe_dir, &config.mps.shm_dir);
    tracing::debug!("probing for an MPS daemon in {}", pipe_dir.display());
    let or_configure = format!("or set [mps] in {}", config.path.display());
    ensure!(
        listens(&pipe_dir.join(SOCKET)),
        "no MPS daemon listens in {}; start `nvidia-cuda-mps-control -d`, {or_configure}",
        pipe_dir.display()
    );
    let resolve = |dir: &Path| match mount_source(dir) {
        Ok(source) => Ok(source),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{} is missing; make it, {or_configure}", dir.display())
        }
        Err(error) => bail!("{error}, {or_configure}"),
    };
    let (pipes, shm) = (resolve(pipe_dir)?, resolve(shm_dir)?);
    let mounted_shm = container.bundle.mount_at("/dev/shm").filter(|shm| shm.is_bind());
    Ok(MpsDaemon {
        uid: user_of(&pipes)?,
        shares_shm: mounted_shm.is_some_and(|mounted| is_same_file(&mounted.source, shm_dir)),
        pipe_dir: MpsDir { path: pipes.path, is_replaceable: pipes.is_replaceable },
        shm_dir: MpsDir { path: shm.path, is_replaceable: shm.is_replaceable },
    })
}

/// Root's pipe directory may be open to all, so that another user's daemon can listen in it.
fn user_of(pipes: &MountSource) -> Result<u32> {
    let path = pipes.path.join(SOCKET);
    let socket =
        path.symlink_metadata().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(socket.file_type().is_socket(), "{} is not a socket; remove it", path.display());
    Ok(if pipes.metadata.uid() == 0 { socket.uid() } else { pipes.metadata.uid() })
}

/// Connects with the wrong type of socket, so that the daemon never notices. The kernel answers
/// `EPROTOTYPE` if the socket is live, and another error for the file that a dead daemon leaves.
pub fn listens(socket: &Path) -> bool {
    match UnixDatagram::unbound().and_then(|probe| probe.connect(socket)) {
        Ok(()) => true,
        Err(error) => error.raw_os_error() == Some(EPROTOTYPE),
    }
}
