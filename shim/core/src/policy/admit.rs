//! Admitting a request before the host is probed, and what an admitted request allows later.

use anyhow::Result;
use gpushim_config::{Config, Permission};

use super::narrow::narrow_for_pod;
use super::permissions::{check_capabilities, check_grants};
use super::pod::Pod;
use crate::request::{Needs, Request};
use crate::start::Start;
use crate::vendor::Vendor;

/// A request that has passed admission. Only `admit` makes one, and the planner takes nothing else.
#[derive(Debug)]
pub struct Admitted {
    request: Request,
    pod: Option<Pod>,
}

/// Narrows a pod's request to the parts that apply to this container, and fails for a part that needs
/// a privilege or a grant that it lacks. Returns `None` if nothing is left to do.
pub fn admit(start: &Start, mut request: Request, pod: Option<Pod>) -> Result<Option<Admitted>> {
    check_capabilities(start, &request)?;
    if let Some(pod) = &pod {
        request = narrow_for_pod(start, request, pod)?;
        check_grants(start, &request, pod)?;
    }
    // The toolkit's hook must still be removed, or it would give what has just been withheld.
    let has_work = request.asks_for_anything(start) || start.container.calls_toolkit_hook();
    Ok(has_work.then_some(Admitted { request, pod }))
}

impl Admitted {
    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn pod(&self) -> Option<&Pod> {
        self.pod.as_ref()
    }

    /// `cdi_vendor` is the vendor of any GPUs that the request's CDI names bring.
    pub fn needs(&self, start: &Start, cdi_vendor: Option<Vendor>) -> Needs<'_> {
        // A container with no allocated GPU and no `gpus` grant must not cause gpushim to load a
        // driver that an administrator has unloaded.
        let may_load_driver = self
            .pod()
            .is_none_or(|pod| pod.has_grant(Permission::Gpus) || pod.allocated_vendor().is_some());
        Needs::new(start, &self.request, cdi_vendor, may_load_driver)
    }

    /// Checks that the container may have a child link for its RDMA device. This cannot be part of
    /// admission, because only a RoCE device needs one. RDMA from `[defaults]` needs no grant.
    pub fn check_may_attach(&self, config: &Config) -> Result<()> {
        match (&self.pod, &self.request.rdma) {
            (Some(pod), Some(asked)) => pod.require_grant(Permission::Net, asked, config),
            _ => Ok(()),
        }
    }
}
