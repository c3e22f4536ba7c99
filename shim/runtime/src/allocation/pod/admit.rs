//! Which parts of a request hold for one container of a pod, and which of them need a grant.

use std::collections::HashSet;

use anyhow::Result;
use gpushim_cdi::bundle::Env;
use gpushim_config::{Config, Gpus, Net, Permission, Rdma};

use super::Pod;
use crate::container::Container;
use crate::node::gpu::Vendor;
use crate::request::{
    Extra, Request, Scope, VendorRdma, cdi_names, is_gpu_kind, is_vendor_variable,
};

impl Pod {
    /// The request as it stands for this container, or an error where it needs a grant.
    #[inline(never)]
    pub fn admit(
        &self,
        mut request: Request,
        container: &Container,
        config: &Config,
    ) -> Result<Request> {
        let given = container.own_gpu_vendor();
        let recorded = self.own_holdings().find_map(|holding| holding.vendor);
        let holds_gpus = recorded.or(given).is_some();
        if !holds_gpus && self.holdings.iter().any(|holding| holding.vendor.is_some()) {
            request = self.sidecars_request(container)?;
        }
        if given.is_some() {
            // The engine has read the plugin's CDI names itself.
            request.cdi.retain(|name| !self.was_replied(&name.to_string()));
        }
        if request == Request::default() {
            return Ok(request);
        }
        follow_record(&mut request, recorded);
        if !holds_gpus && !self.grants.contains(&Permission::Gpus) {
            withdraw_all_gpus(&mut request);
        }
        self.check_grants(&request, container, config).map(|()| request)
    }

    /// The pod's annotations are for the containers that hold its GPUs.
    fn sidecars_request(&self, container: &Container) -> Result<Request> {
        let mut request = Request::read_in(Scope::Container, container)?;
        let pod_wide: HashSet<_> = cdi_names(container)?.into_iter().collect();
        request.cdi.retain(|name| !pod_wide.contains(name) || self.was_replied(&name.to_string()));
        Ok(request)
    }

    fn was_replied(&self, text: &str) -> bool {
        self.own_holdings().any(|holding| holding.replied.iter().any(|replied| replied == text))
    }

    fn check_grants(
        &self,
        request: &Request,
        container: &Container,
        config: &Config,
    ) -> Result<()> {
        let mut needs: Vec<(Permission, String)> = Vec::new();
        let rdma = request.rdma.as_ref().filter(|rdma| rdma.value != Rdma::None);
        let net = request.net.as_ref().filter(|net| net.value != Net::None);
        needs.extend(rdma.map(|asked| (Permission::Rdma, asked.to_string())));
        needs.extend(net.map(|asked| (Permission::Net, asked.to_string())));
        needs.extend(request.mps.as_ref().map(|asked| (Permission::Mps, asked.to_string())));
        needs.extend(
            request.vendor_rdma.as_ref().map(|asked| (Permission::Rdma, asked.to_string())),
        );
        needs.extend(request.cdi.iter().map(|name| (Permission::Cdi, name.to_string())));
        for asked in &request.extras {
            let reaches_gpus = matches!(asked.value, Extra::MigConfig | Extra::MigMonitor);
            let widest = reaches_gpus || self.grants.contains(&Permission::Gpus);
            needs
                .push((if widest { Permission::Gpus } else { Permission::Cdi }, asked.to_string()));
        }
        for (permission, asked) in needs {
            // A long variable is cut short for messages, and must match the reply to its end.
            let (name, _) = Env::split(&asked);
            let value = container.bundle.process.env.get(name).filter(|_| is_vendor_variable(name));
            let whole = value.map_or(asked.clone(), |value| format!("{name}={}", value.trim()));
            if !self.was_replied(&whole) {
                self.require(permission, asked, config)?;
            }
        }
        Ok(())
    }
}

/// Turns the request to the GPUs that the kubelet has recorded, unless it names some.
fn follow_record(request: &mut Request, recorded: Option<Vendor>) {
    // An image's "all" for the other vendor is no word about this pod's GPUs.
    if recorded.is_some()
        && request.vendor != recorded
        && request.vendor_gpus.take_if(|asked| asked.value == Gpus::All).is_some()
    {
        request.vendor = None;
    }
    request.vendor = request.vendor.or(recorded);
    let names_gpus = request.gpus.is_some()
        || request.vendor_gpus.is_some()
        || request.cdi.iter().any(is_gpu_kind);
    request.held_gpus = !names_gpus && recorded.is_some();
}

/// Most CUDA images say "all". With nothing to give, not even a broken driver may stop them.
fn withdraw_all_gpus(request: &mut Request) {
    let all = [&mut request.gpus, &mut request.vendor_gpus]
        .map(|asked| asked.take_if(|asked| asked.value == Gpus::All));
    request.unmet = all.into_iter().flatten().next();
    if request.unmet.is_some() {
        (request.vendor, request.extras) = (None, Vec::new());
        request.vendor_rdma.take_if(|asked| asked.value == VendorRdma::All);
    }
}
