//! A Kubernetes pod's container. The pod's author writes its environment and annotations, so those
//! widen nothing: what it may have comes from the kubelet's record and the configuration's grants.

use anyhow::{Result, bail, ensure};
use gpushim_cdi::bundle::View;
use gpushim_config::{Config, Gpus, Net, Permission, Rdma};

use super::kubelet::{self, Holding};
use super::{Allocation, GpuSet, Holder, job};
use crate::container::Container;
use crate::node::Inventory;
use crate::node::gpu::Vendor;
use crate::request::{Extra, Request, Scope, cdi_names, names_gpu};

/// The keys that containerd and CRI-O write last: the pod's UID, namespace and name, and the
/// container's name. Under either, a pod may be able to imitate the other's.
const IDENTITY_KEYS: [[&str; 4]; 2] = [
    [
        "io.kubernetes.cri.sandbox-uid",
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.cri.sandbox-name",
        "io.kubernetes.cri.container-name",
    ],
    [
        "io.kubernetes.pod.uid",
        "io.kubernetes.pod.namespace",
        "io.kubernetes.pod.name",
        "io.kubernetes.container.name",
    ],
];
const CONTAINER_TYPE: &str = "io.kubernetes.cri.container-type";

/// CRI-O's container type is no sign of a pod, as Podman sets it too.
pub fn is_pod(bundle: &View) -> bool {
    let mut keys = IDENTITY_KEYS.iter().flat_map(|keys| &keys[..2]).chain([&CONTAINER_TYPE]);
    keys.any(|key| bundle.annotations.contains_key(*key))
        || bundle.linux.cgroups_path.contains("kubepods")
}

pub fn is_sandbox(bundle: &View) -> bool {
    let is =
        |key: &str, value: &str| bundle.annotations.get(key).is_some_and(|found| found == value);
    is(CONTAINER_TYPE, "sandbox") || is(IDENTITY_KEYS[1][3], "POD")
}

/// Good for choosing among the pod's own annotations, and nothing more.
pub fn container_name(bundle: &View) -> Option<&str> {
    IDENTITY_KEYS.iter().find_map(|keys| bundle.annotations.get(keys[3])).map(String::as_str)
}

pub fn sandbox_id(bundle: &View) -> Option<&str> {
    let keys = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
    keys.iter()
        .find_map(|key| bundle.annotations.get(*key))
        .filter(|_| is_pod(bundle))
        .map(String::as_str)
}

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

    fn was_replied(&self, text: &str) -> bool {
        self.own_holdings().any(|holding| holding.replied.iter().any(|replied| replied == text))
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

    /// The request as it stands for this container, or an error where it needs a grant.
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
            request = Request::read_in(Scope::Container, container)?;
            let pod_wide = cdi_names(container)?;
            request
                .cdi
                .retain(|name| !pod_wide.contains(name) || self.was_replied(&name.to_string()));
        }
        if given.is_some() {
            // The engine has read the plugin's CDI names itself.
            request.cdi.retain(|name| !self.was_replied(&name.to_string()));
        }
        if request == Request::default() {
            return Ok(request);
        }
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
            || request.cdi.iter().any(names_gpu);
        request.held_gpus = !names_gpus && recorded.is_some();

        // Most CUDA images say "all". With nothing to give, not even a broken driver may stop them.
        if !holds_gpus && !self.grants.contains(&Permission::Gpus) {
            let all = [&mut request.gpus, &mut request.vendor_gpus]
                .map(|asked| asked.take_if(|asked| asked.value == Gpus::All));
            request.unmet = all.into_iter().flatten().next();
            if request.unmet.is_some() {
                (request.vendor, request.extras) = (None, Vec::new());
                request.vendor_rdma.take_if(|asked| asked.origin.starts_with("NVIDIA_"));
            }
        }
        self.check_grants(&request, config).map(|()| request)
    }

    fn check_grants(&self, request: &Request, config: &Config) -> Result<()> {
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
        needs.retain(|(_, asked)| !self.was_replied(asked));
        needs
            .into_iter()
            .try_for_each(|(permission, asked)| self.require(permission, asked, config))
    }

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
