//! What one container of a Kubernetes pod may have.
//!
//! The pod's author writes its environment and annotations, so those give it no rights. Its rights
//! come from the kubelet's checkpoint and from the grants in the configuration. A privileged
//! container has every grant.

use std::fmt::Display;

use anyhow::{Result, ensure};
use gpushim_config::{Config, Permission};

use super::kubelet::PluginAllocation;
use crate::container::kubernetes::{PodIdentity, is_pod};
use crate::scheduler::Job;
use crate::start::Start;
use crate::vendor::Vendor;

#[derive(Clone, Debug)]
pub struct Pod {
    pub identity: PodIdentity,
    /// What the kubelet has allocated to any of the pod's containers.
    allocations: Vec<PluginAllocation>,
    grants: Vec<Permission>,
}

impl Pod {
    /// Returns `None` for a container that is in no pod. `read_checkpoint` returns the allocations of
    /// the pod with a given UID.
    pub fn of(
        start: &Start,
        read_checkpoint: impl FnOnce(&str) -> Result<Vec<PluginAllocation>>,
    ) -> Result<Option<Self>> {
        let bundle = &start.container.bundle;
        if !is_pod(bundle) {
            return Ok(None);
        }
        // An older Podman copies annotations from the image, and a job's owner writes the whole
        // bundle. Either could name a namespace to gain its grants.
        let manager = bundle.annotations.get("io.container.manager");
        let is_podman =
            start.caller.is_old_podman() || manager.is_some_and(|name| name == "libpod");
        ensure!(
            !is_podman && Job::parse(&start.caller.env).is_none(),
            "the container has a Kubernetes pod's annotations, but Podman or a job starts it; remove them"
        );
        let identity = PodIdentity::of(bundle)?;
        let grants = if start.container.is_privileged() {
            Permission::ALL.into()
        } else if identity.uid.is_empty() || identity.namespace.is_empty() {
            Vec::new()
        } else {
            start.config.kubernetes.grants_of(&identity.namespace)
        };
        let allocations =
            if identity.uid.is_empty() { Vec::new() } else { read_checkpoint(&identity.uid)? };
        Ok(Some(Self { identity, allocations, grants }))
    }

    pub(super) fn has_grant(&self, permission: Permission) -> bool {
        self.grants.contains(&permission)
    }

    /// `asked` is the part of the request that needs the grant.
    pub(super) fn require_grant(
        &self,
        permission: Permission,
        asked: impl Display,
        config: &Config,
    ) -> Result<()> {
        ensure!(
            self.has_grant(permission),
            "{asked}: namespace {:?} has no grant for \"{}\"; add it to [[kubernetes.grant]] in {}",
            self.identity.namespace,
            permission.name(),
            config.path.display()
        );
        Ok(())
    }

    pub(super) fn pod_allocations(&self) -> impl Iterator<Item = &PluginAllocation> {
        self.allocations.iter()
    }

    pub(super) fn container_allocations(&self) -> impl Iterator<Item = &PluginAllocation> {
        self.pod_allocations().filter(|allocation| allocation.container == self.identity.container)
    }

    /// The vendor of the GPUs that the kubelet has allocated to this container, if there are any.
    pub(super) fn allocated_vendor(&self) -> Option<Vendor> {
        self.container_allocations().find_map(|allocation| allocation.vendor)
    }

    /// Whether a device plugin gave this container the variable, path or CDI name in `item`.
    pub(super) fn is_from_plugin(&self, item: &str) -> bool {
        self.container_allocations().flat_map(|allocation| &allocation.reply).any(|r| r == item)
    }
}
