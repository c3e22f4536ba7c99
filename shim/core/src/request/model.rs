//! The whole of a container's request.

use std::collections::HashSet;

use anyhow::Result;
use gpushim_cdi::QualifiedName;
use gpushim_config::{Gpus, Mps, Net, Peers, Rdma};

use super::annotations::{Annotations, Scope};
use super::asked::Asked;
use super::cdi;
use super::variables::{self, Companion, VendorRdma};
use crate::container::kubernetes;
use crate::start::Start;
use crate::vendor::Vendor;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// From `gpushim/gpus`, where an index counts within the allocation.
    pub gpus: Option<Asked<Gpus>>,
    /// From a vendor's variable, where an index counts as in `nvidia-smi` and `none` still asks for
    /// the driver.
    pub vendor_gpus: Option<Asked<Gpus>>,
    /// The vendor whose GPUs are meant, where the request says.
    pub vendor: Option<Vendor>,
    /// The container names no GPU, and so asks for those that its job or pod was allocated.
    pub allocated_gpus: bool,
    pub peers: Option<Asked<Peers>>,
    pub rdma: Option<Asked<Rdma>>,
    pub vendor_rdma: Option<Asked<VendorRdma>>,
    pub net: Option<Asked<Net>>,
    /// Set only where MPS is switched on.
    pub mps: Option<Asked<Mps>>,
    pub companions: Vec<Asked<Companion>>,
    pub cdi: Vec<QualifiedName>,
    /// A request for all GPUs that policy has withdrawn, because the pod's container may have none.
    pub withdrawn: Option<Asked<Gpus>>,
}

impl Request {
    /// Returns `None` if the container asks for nothing.
    pub fn parse(start: &Start) -> Result<Option<Self>> {
        if kubernetes::is_sandbox(&start.container.bundle) {
            return Ok(None);
        }
        let request = Self::parse_in(start, Scope::All)?;
        Ok(request.asks_for_anything(start).then_some(request))
    }

    pub(crate) fn parse_in(start: &Start, scope: Scope) -> Result<Self> {
        let annotations = Annotations::read(start, scope)?;
        let mut request = Self {
            gpus: annotations.get("gpus")?,
            peers: annotations.get("peers")?,
            rdma: annotations.get("rdma")?,
            net: annotations.get("net")?,
            mps: annotations.get("mps")?.filter(|mps| mps.value == Mps::On),
            cdi: cdi::names_in_annotations(start.container)?,
            ..Self::default()
        };
        request.read_vendor_variables(start)?;
        let mut seen = HashSet::new();
        request.cdi.retain(|name| seen.insert(name.clone()));
        Ok(request)
    }

    /// A container that the engine has given a GPU also asks for whatever `[defaults]` adds.
    pub(crate) fn asks_for_anything(&self, start: &Start) -> bool {
        let has_defaults = start.config.defaults.give_anything();
        *self != Self::default() || (has_defaults && start.container.given_gpu_vendor().is_some())
    }

    /// Whether `gpushim/gpus` or the allocation asks for GPUs. Neither of them names a vendor.
    pub(crate) fn asks_for_gpus_of_any_vendor(&self) -> bool {
        self.allocated_gpus || self.gpus.as_ref().is_some_and(|gpus| gpus.value != Gpus::None)
    }

    /// Fills in what the annotations have left open. An annotation overrides a vendor's variable.
    fn read_vendor_variables(&mut self, start: &Start) -> Result<()> {
        let container = start.container;
        if self.gpus.is_none() && !self.cdi.iter().any(cdi::is_gpu) {
            if let Some(visible) = variables::visible_devices(container)? {
                self.vendor = visible.gpus.is_some().then_some(visible.vendor);
                self.vendor_gpus = visible.gpus;
                self.cdi.extend(visible.cdi);
            } else if let Some(job) = &start.job {
                let for_other_tasks =
                    start.caller.builds_for_every_task() && job.has_gpus_on_host();
                self.allocated_gpus = job.names_gpus() || for_other_tasks;
            }
        }
        let wants_gpus = self.asks_for_gpus_of_any_vendor()
            || self.vendor_gpus.is_some()
            || self.cdi.iter().any(cdi::is_gpu);
        if wants_gpus {
            self.companions = variables::companions(container)?;
        }
        if self.rdma.is_none() {
            self.vendor_rdma = variables::rdma(container, wants_gpus)?;
        }
        Ok(())
    }
}
