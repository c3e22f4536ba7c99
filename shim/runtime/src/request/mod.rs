//! What a container asks for: its annotations, the caller's variables and the vendors'.

mod keys;
mod signs;
mod vendor;

use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::QualifiedName;
use gpushim_config::{Config, Gpus, Mps, Net, Peers, Rdma, words};

use self::keys::Keys;
pub use self::signs::may_ask;
pub use self::vendor::{Extra, VendorRdma, asks_for_nvidia, is_vendor_variable};
use crate::allocation::job::Job;
use crate::container::{Container, pod};
use crate::node::gpu::Vendor;
use crate::specs::GPU_KIND;

const CDI_PREFIX: &str = "cdi.k8s.io/";
const MAX_CDI_NAMES: usize = 4096;

/// A value, and where it came from in the user's own words: `gpushim/gpus=0,1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Asked<T> {
    pub value: T,
    pub origin: String,
}

impl<T> fmt::Display for Asked<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.origin.fmt(f)
    }
}

/// Which of a pod's annotations count.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Whole,
    /// Only those that name the container.
    Container,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// From `gpushim/gpus`, where an index counts within the allocation.
    pub gpus: Option<Asked<Gpus>>,
    /// From a vendor's variable, where an index counts as in `nvidia-smi`, and where `none` still
    /// asks for the driver.
    pub vendor_gpus: Option<Asked<Gpus>>,
    /// Whose variable that is.
    pub vendor: Option<Vendor>,
    /// Neither of the above was given, inside a job or a pod that holds GPUs.
    pub held_gpus: bool,
    pub peers: Option<Asked<Peers>>,
    pub rdma: Option<Asked<Rdma>>,
    pub vendor_rdma: Option<Asked<VendorRdma>>,
    pub net: Option<Asked<Net>>,
    /// Set only where it is on.
    pub mps: Option<Asked<Mps>>,
    pub extras: Vec<Asked<Extra>>,
    pub cdi: Vec<QualifiedName>,
    /// A pod's container asked for all GPUs, and holds none.
    pub unmet: Option<Asked<Gpus>>,
}

impl Request {
    /// `None` if the container asks for nothing.
    pub fn read(container: &Container, config: &Config) -> Result<Option<Self>> {
        if pod::is_sandbox(&container.bundle) {
            return Ok(None);
        }
        Ok(Some(Self::read_in(Scope::Whole, container)?)
            .filter(|request| request.asks(container, config)))
    }

    pub fn asks(&self, container: &Container, config: &Config) -> bool {
        *self != Self::default()
            || config.defaults.rdma != Rdma::None && container.own_gpu_vendor().is_some()
    }

    pub fn read_in(scope: Scope, container: &Container) -> Result<Self> {
        let keys = Keys::read(scope, container)?;
        let mut request = Self {
            gpus: keys.get("gpus")?,
            peers: keys.get("peers")?,
            rdma: keys.get("rdma")?,
            net: keys.get("net")?,
            mps: keys.get("mps")?.filter(|mps| mps.value == Mps::On),
            cdi: cdi_names(container)?,
            ..Self::default()
        };
        request.read_vendor_variables(container)?;
        let mut seen = HashSet::new();
        request.cdi.retain(|name| seen.insert(name.clone()));

        Ok(request)
    }

    /// An annotation beats each of them.
    fn read_vendor_variables(&mut self, container: &Container) -> Result<()> {
        if self.gpus.is_none() && !self.cdi.iter().any(is_gpu_kind) {
            match vendor::visible_devices(container)? {
                Some(visible) => {
                    self.vendor = visible.gpus.is_some().then_some(visible.vendor);
                    self.vendor_gpus = visible.gpus;
                    self.cdi.extend(visible.cdi);
                }
                None => {
                    self.held_gpus = Job::of(container).is_some_and(|job| {
                        job.has_gpus()
                            || container.is_shared_by_tasks() && job.count_on_node() > Some(0)
                    })
                }
            }
        }
        let wants_gpus = self.gpus.as_ref().is_some_and(|gpus| gpus.value != Gpus::None)
            || self.vendor_gpus.is_some()
            || self.held_gpus
            || self.cdi.iter().any(is_gpu_kind);
        if wants_gpus {
            self.extras = vendor::extras(container)?;
        }
        if self.rdma.is_none() {
            self.vendor_rdma = vendor::rdma(container, wants_gpus)?;
        }
        Ok(())
    }

    /// The RDMA request, or else the configured default for a container with a GPU.
    pub fn rdma_or_default(&self, config: &Config, has_gpu: bool) -> Option<Asked<Rdma>> {
        let default = || {
            let origin = format!("[defaults] rdma in {}", config.path.display());
            has_gpu.then(|| Asked { value: config.defaults.rdma.clone(), origin })
        };
        self.rdma.clone().or_else(default).filter(|rdma| rdma.value != Rdma::None)
    }
}

pub(crate) fn cdi_names(container: &Container) -> Result<Vec<QualifiedName>> {
    let mut names = Vec::new();
    for (key, value) in &container.bundle.annotations {
        if key.trim().to_ascii_lowercase().starts_with(CDI_PREFIX) {
            let parse = || words::split(value)?.into_iter().map(str::parse).collect();
            let parsed: Result<Vec<_>> = parse();
            names.extend(parsed.with_context(|| key.clone())?);
            ensure!(
                names.len() <= MAX_CDI_NAMES,
                "the annotations hold over {MAX_CDI_NAMES} CDI names; name fewer"
            );
        }
    }
    Ok(names)
}

pub(crate) fn is_gpu_kind(name: &QualifiedName) -> bool {
    Vendor::behind(name).is_some() && name.kind.ends_with("/gpu") || name.kind == GPU_KIND
}

/// `name=value` for a message, with a long value cut short.
fn origin(name: &str, value: &str) -> String {
    let value = value.trim();
    match value.char_indices().nth(100) {
        Some((end, _)) => format!("{name}={}...", &value[..end]),
        None => format!("{name}={value}"),
    }
}
