//! Admission: the checks on a request that can be made before the host is probed.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use gpushim_cdi::bundle::Env;
use gpushim_config::{Config, Gpus, Net, Permission, Rdma};

use super::pod::Pod;
use crate::request::{Needs, Request, Scope, VendorRdma, cdi};
use crate::start::Start;
use crate::vendor::{Vendor, is_vendor_variable};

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
        // A pod with no claim to a GPU must not load a driver that an operator has unloaded.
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

fn check_capabilities(start: &Start, request: &Request) -> Result<()> {
    for asked in request.companions.iter().filter(|asked| asked.value.reaches_every_gpu()) {
        ensure!(
            start.container.has_cap_sys_admin(),
            "{asked}: it reaches every MIG device of the host, so the container needs CAP_SYS_ADMIN"
        );
    }
    Ok(())
}

fn narrow_for_pod(start: &Start, mut request: Request, pod: &Pod) -> Result<Request> {
    let engine_gave_gpus = start.container.given_gpu_vendor().is_some();
    let has_gpus = engine_gave_gpus || pod.allocated_vendor().is_some();
    let pod_has_gpus = pod.pod_allocations().any(|allocation| allocation.vendor.is_some());
    if pod_has_gpus && !has_gpus {
        request = sidecar_request(start, pod)?;
    }
    if engine_gave_gpus {
        // The engine has already applied the CDI names in the plugin's reply.
        request.cdi.retain(|name| !pod.is_from_plugin(&name.to_string()));
    }
    if request == Request::default() {
        return Ok(request);
    }
    default_to_allocation(&mut request, pod.allocated_vendor());
    if !has_gpus && !pod.has_grant(Permission::Gpus) {
        withdraw_all_gpus(&mut request);
    }
    Ok(request)
}

/// A pod's annotations are meant for the containers that have its GPUs. A sidecar gets only those
/// that name it, and the CDI names that a device plugin gave it.
fn sidecar_request(start: &Start, pod: &Pod) -> Result<Request> {
    let mut request = Request::parse_in(start, Scope::ThisContainer)?;
    check_capabilities(start, &request)?;
    let pod_wide: HashSet<_> = cdi::names_in_annotations(start.container)?.into_iter().collect();
    request.cdi.retain(|name| !pod_wide.contains(name) || pod.is_from_plugin(&name.to_string()));
    Ok(request)
}

/// Makes a request that names no GPU ask for those that the kubelet has allocated.
fn default_to_allocation(request: &mut Request, allocated: Option<Vendor>) {
    // An image that asks for all of another vendor's GPUs says nothing about this pod's GPUs.
    let asks_for_all = request.vendor_gpus.as_ref().is_some_and(|asked| asked.value == Gpus::All);
    if asks_for_all && allocated.is_some() && request.vendor != allocated {
        request.vendor_gpus = None;
        request.vendor = None;
    }
    request.vendor = request.vendor.or(allocated);
    let names_gpus = request.gpus.is_some()
        || request.vendor_gpus.is_some()
        || request.cdi.iter().any(cdi::is_gpu);
    request.allocated_gpus = allocated.is_some() && !names_gpus;
}

/// Most CUDA images ask for all GPUs. In a container that may have none, that request is dropped
/// here, so that the driver is never probed and a broken one cannot stop the container.
fn withdraw_all_gpus(request: &mut Request) {
    let by_annotation = request.gpus.take_if(|asked| asked.value == Gpus::All);
    let by_variable = request.vendor_gpus.take_if(|asked| asked.value == Gpus::All);
    request.withdrawn = by_annotation.or(by_variable);
    if request.withdrawn.is_some() {
        request.vendor = None;
        request.companions.clear();
        request.vendor_rdma.take_if(|asked| asked.value == VendorRdma::All);
    }
}

/// Each part of the request must either come from a device plugin or have its grant.
fn check_grants(start: &Start, request: &Request, pod: &Pod) -> Result<()> {
    let check = |permission, origin: &str| {
        if pod.is_from_plugin(&in_full(start, origin)) {
            return Ok(());
        }
        pod.require_grant(permission, origin, start.config)
    };
    if let Some(asked) = request.rdma.as_ref().filter(|asked| asked.value != Rdma::None) {
        check(Permission::Rdma, &asked.origin)?;
    }
    if let Some(asked) = request.net.as_ref().filter(|asked| asked.value != Net::None) {
        check(Permission::Net, &asked.origin)?;
    }
    if let Some(asked) = &request.mps {
        check(Permission::Mps, &asked.origin)?;
    }
    if let Some(asked) = &request.vendor_rdma {
        check(Permission::Rdma, &asked.origin)?;
    }
    for name in &request.cdi {
        check(Permission::Cdi, &name.to_string())?;
    }
    for asked in &request.companions {
        // The `gpus` grant covers every companion. The `cdi` grant covers the harmless ones.
        if !pod.has_grant(Permission::Gpus) {
            let is_harmless = !asked.value.reaches_every_gpu();
            check(if is_harmless { Permission::Cdi } else { Permission::Gpus }, &asked.origin)?;
        }
    }
    Ok(())
}

/// An origin cuts a long value short, but a variable must match the plugin's reply to its very end.
fn in_full(start: &Start, origin: &str) -> String {
    let (name, _) = Env::split(origin);
    match start.container.env(name) {
        Some(value) if is_vendor_variable(name) => format!("{name}={}", value.trim()),
        _ => origin.to_owned(),
    }
}
