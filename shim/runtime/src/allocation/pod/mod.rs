//! A Kubernetes pod's container. The pod's author writes its environment and annotations, so those
//! widen nothing: what it may have comes from the kubelet's record and the configuration's grants.

mod admit;

use anyhow::{Result, bail, ensure};
use gpushim_config::{Config, Permission};

use super::kubelet::{self, Holding};
use super::{Allocation, GpuSet, Holder, job};
use crate::container::Container;
use crate::container::pod::{IDENTITY_KEYS, is_pod};
use crate::node::Inventory;
use crate::node::gpu::Vendor;

#[derive(Clone, Debug, Default)]
pub struct Pod {
    uid: String,
    namespace: String,
    name: String,
    container: String,
    holdings: Vec<Holding>,
    grants: Vec<Permission>,
}

impl Pod {
    /// `None` for a container that is in no pod.
    pub fn of(container: &Container, config: &Config) -> Result<Option<Self>> {
        if !is_pod(&container.bundle) {
            return Ok(None);
        }
        let mut pod = Self::identify(container, config)?;
        if !pod.uid.is_empty() {
            pod.holdings = kubelet::holdings(&pod.uid, config)?;
        }
        Ok(Some(pod))
    }

    #[inline(never)]
    fn identify(container: &Container, config: &Config) -> Result<Self> {
        let annotations = &container.bundle.annotations;
        // An older Podman copies an image's annotations, and a namespace's name brings its grants.
        let by_podman =
            annotations.get("io.container.manager").is_some_and(|name| name == "libpod");
        ensure!(
            !by_podman && !job::is_in(&container.caller_env),
            "the container has a Kubernetes pod's annotations, but Podman or a job starts it; remove them"
        );
        let [uid, namespace, name, container_name] = [0, 1, 2, 3].map(|field| {
            let [first, second] = IDENTITY_KEYS.map(|keys| keys[field]);
            match (annotations.get(first), annotations.get(second)) {
                (Some(a), Some(b)) if a != b => {
                    bail!("{first} and {second} disagree; remove the one that the pod sets")
                }
                (a, b) => Ok(a.or(b).cloned().unwrap_or_default()),
            }
        });
        let (uid, namespace, name) = (uid?, namespace?, name?);
        let grants = match container.is_privileged() {
            true => Permission::ALL.into(),
            false if uid.is_empty() || namespace.is_empty() => Vec::new(),
            false => config.kubernetes.grants_of(&namespace),
        };
        Ok(Self { uid, namespace, name, container: container_name?, holdings: Vec::new(), grants })
    }

    fn own_holdings(&self) -> impl Iterator<Item = &Holding> {
        self.holdings.iter().filter(|holding| holding.container == self.container)
    }

    pub fn may_have_gpus(&self) -> bool {
        self.grants.contains(&Permission::Gpus)
            || self.own_holdings().any(|holding| holding.vendor.is_some())
    }

    pub fn require(
        &self,
        permission: Permission,
        asked: impl std::fmt::Display,
        config: &Config,
    ) -> Result<()> {
        ensure!(
            self.grants.contains(&permission),
            "{asked}: namespace {:?} has no grant for \"{}\"; add it to [[kubernetes.grant]] in {}",
            self.namespace,
            permission.name(),
            config.path.display()
        );
        Ok(())
    }

    #[inline(never)]
    pub(super) fn allocation(
        &self,
        container: &Container,
        inventory: &Inventory,
    ) -> Result<Allocation> {
        let all = &inventory.gpus;
        if inventory.driver.is_some() && inventory.vendor == Vendor::Nvidia {
            for uuid in self.own_holdings().flat_map(Holding::uuids) {
                let is_there = all.iter().any(|gpu| gpu.facts.uuid == uuid);
                ensure!(
                    is_there,
                    "the kubelet allocated {uuid}, which this node no longer has; restart the device plugin, and replace the pod"
                );
            }
        }
        let node: GpuSet = (0..all.len()).collect();
        let among = |holdings: Vec<&Holding>| -> GpuSet {
            let holds = |gpu: &usize| {
                holdings
                    .iter()
                    .any(|holding| holding.vendor.is_some() && holding.includes(&all[*gpu]))
                    || all[*gpu].compute_nodes().all(|node| container.was_given(node))
            };
            node.iter().copied().filter(holds).collect()
        };
        let (held, of_pod) =
            (among(self.own_holdings().collect()), among(self.holdings.iter().collect()));
        let widened = |permission, set: &GpuSet| {
            if self.grants.contains(&permission) { &node } else { set }.clone()
        };
        let (gpus, reach) = (widened(Permission::Gpus, &held), widened(Permission::Peers, &of_pod));
        Ok(Allocation { holder: Holder::Pod, gpus, reach, held })
    }

    /// How a CNI plugin is told of the pod.
    pub fn cni_args(&self) -> String {
        let Self { uid, namespace, name, .. } = self;
        let [uid, namespace, name] =
            [uid, namespace, name].map(|value| value.replace([';', '='], ""));
        format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"
        )
    }
}
