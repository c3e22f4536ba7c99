//! Finding the NCCL topology file that describes this host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_config::Config;
use gpushim_core::facts::rdma::Fabric;
use gpushim_core::facts::topology::Topology;

use crate::log::PassOver;
use crate::system::files::{self, attribute, names_in};
use crate::system::trust;

/// Where the images of Azure and AWS, and NVIDIA's topology daemon, keep topology files.
const DIRS: [&str; 4] = [
    "/opt/microsoft",
    "/opt/amazon/ofi-nccl/share/aws-ofi-nccl/xml",
    "/opt/aws-ofi-nccl/share/aws-ofi-nccl/xml",
    "/var/run/nvidia-topologyd",
];
const MAX_BYTES: u64 = 1 << 20;

/// Returns `None` if sysfs already shows the real PCI tree, or if no file fits.
pub fn find(fabric: &Fabric, config: &Config) -> Result<Option<Topology>> {
    // One configuration serves a whole cluster. A host with nothing to pair need not have the file.
    if fabric.devices.is_empty() || fabric.gpu_paths.is_empty() {
        return Ok(None);
    }
    if let Some(file) = &config.rdma.topology {
        return read(file).and_then(trusted).map(Some);
    }
    if fabric.has_shared_switch() {
        return Ok(None);
    }
    let in_dirs =
        DIRS.iter().flat_map(|dir| names_in(dir).into_iter().map(|name| Path::new(dir).join(name)));
    let in_dirs =
        in_dirs.filter(|file| file.extension().is_some_and(|extension| extension == "xml"));
    let found = in_dirs.filter_map(|file| read(&file).pass_over("a topology file"));
    let (named, error) = match named_in_nccl_conf().map(|file| read(&file)).transpose() {
        Ok(named) => (named, None),
        Err(error) => (None, Some(error)),
    };
    let best = Topology::best_fit(named.into_iter().chain(found), fabric);
    if let (None, Some(error)) = (&best, error) {
        tracing::warn!("an RDMA device may be far from its GPU: {error:#}; correct /etc/nccl.conf");
    }
    best.map(trusted).transpose()
}

/// The file will be mounted into the container.
fn trusted(topology: Topology) -> Result<Topology> {
    let file = &topology.file;
    trust::check(file)
        .with_context(|| format!("cannot trust the topology file {}", file.display()))?;
    Ok(topology)
}

fn named_in_nccl_conf() -> Option<PathBuf> {
    let text = attribute("/etc/nccl.conf")?;
    text.lines().find_map(|line| line.trim().strip_prefix("NCCL_TOPO_FILE=")).map(PathBuf::from)
}

fn read(file: &Path) -> Result<Topology> {
    tracing::debug!("probing the topology file {}", file.display());
    let parse = || Topology::parse(file, str::from_utf8(&files::read(file, MAX_BYTES)?)?);
    parse().with_context(|| format!("cannot read the topology file {}", file.display()))
}
