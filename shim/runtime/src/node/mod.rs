//! What this node has. Only what NVML must be asked is cached; the rest is read fresh.

pub mod cache;
pub mod network;
pub mod nvidia;
pub mod pci;
pub mod rdma;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use caps::{CapSet, Capability};
use gpushim_cdi::DeviceNode;
use gpushim_config::{Config, Gpus, Net};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

use self::network::Network;
use self::nvidia::{Driver, Gpu};
use self::rdma::Fabric;
use crate::container::Container;
use crate::request::{Request, has_own_gpu};
use crate::specs::SpecDevices;

#[derive(Debug, Default)]
pub struct Inventory {
    /// The GPUs that the caller can open, in PCI order.
    pub gpus: Vec<Gpu>,
    /// `None` where no NVIDIA driver is loaded.
    pub driver: Option<Driver>,
    pub fabric: Fabric,
    pub network: Network,
    /// The highest memlock limit that the caller can give.
    pub memlock: u64,
    /// The container's root filesystem cannot be written, even before it is started.
    pub root_is_read_only: bool,
}

/// The parts of the node that a request depends on. A fault in any other cannot stop it.
#[derive(Clone, Copy)]
pub struct Needs {
    pub gpus: bool,
    pub rdma: bool,
    pub network: bool,
}

impl Needs {
    pub fn of(
        request: &Request,
        specs: &SpecDevices,
        container: &Container,
        config: &Config,
    ) -> Self {
        let gpus = request.gpus.as_ref().is_some_and(|gpus| gpus.value != Gpus::None)
            || request.vendor_gpus.is_some()
            || request.job_gpus
            || !specs.discovered.is_empty()
            || specs.nodes().any(|node| nvidia::is_gpu_node(node.major, node.minor))
            || has_own_gpu(container);
        let rdma = request.rdma_or_default(config, gpus).is_some();
        let network = rdma || request.net.as_ref().is_some_and(|net| net.value != Net::None);
        Self { gpus, rdma, network }
    }
}

impl Inventory {
    pub fn current(needs: Needs, container: &Container, config: &Config) -> Result<Self> {
        let mut inventory = Self::default();
        if needs.gpus {
            (inventory.gpus, inventory.driver) = nvidia::current(config)?;
            inventory.root_is_read_only = access(&container.root, AccessFlags::W_OK)
                .is_err_and(|error| error != nix::Error::ENOENT);
        }
        if needs.rdma {
            inventory.fabric = Fabric::read(inventory.driver.as_ref());
            inventory.memlock = if has_capability(Capability::CAP_SYS_RESOURCE) {
                RLIM_INFINITY
            } else {
                getrlimit(Resource::RLIMIT_MEMLOCK)?.1
            };
        }
        if needs.network {
            inventory.network = Network::read(container, config)?;
        }
        Ok(inventory)
    }
}

/// Whether we hold `capability` over the host, and not just inside a user namespace.
fn has_capability(capability: Capability) -> bool {
    const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false)
        && !fs::metadata("/proc/self/ns/user").is_ok_and(|ns| ns.ino() != INITIAL_USER_NAMESPACE)
}

/// `access` honours the device cgroup, and unlike `open` it cannot wake a GPU for seconds.
fn can_open(node: &Path) -> bool {
    access(node, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
}

/// The node at `/dev/name`, with the live numbers of the one in `dev_dir`.
fn live_node(dev_dir: &Path, name: &str) -> Result<DeviceNode> {
    let path = Path::new("/dev").join(name);
    let host_path = Some(dev_dir.join(name)).filter(|host_path| *host_path != path);
    let mut node = DeviceNode { path, host_path, ..DeviceNode::default() };
    node.read_live()?;
    Ok(node)
}

/// A sysfs or procfs attribute, without its line end.
fn attribute(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The sorted names in a folder, or none if it is not there.
pub fn names_in(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
