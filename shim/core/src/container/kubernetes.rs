//! The annotations by which containerd and CRI-O mark a bundle as part of a Kubernetes pod.

use anyhow::{Result, bail};
use gpushim_cdi::bundle::View;

/// The keys of one annotation under containerd and under CRI-O.
///
/// Each engine writes its keys after the pod's annotations, so a pod cannot forge them. A pod may be
/// able to forge the other engine's keys.
type Keys = [&'static str; 2];

const POD_UID: Keys = ["io.kubernetes.cri.sandbox-uid", "io.kubernetes.pod.uid"];
const NAMESPACE: Keys = ["io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"];
const POD_NAME: Keys = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];
const CONTAINER_NAME: Keys = ["io.kubernetes.cri.container-name", CRIO_CONTAINER_NAME];
const SANDBOX_ID: Keys = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
const CRIO_CONTAINER_NAME: &str = "io.kubernetes.container.name";
/// This is containerd's key. CRI-O's key for the type proves nothing, as Podman sets it too.
const CONTAINER_TYPE: &str = "io.kubernetes.cri.container-type";

/// Which pod a container belongs to. A field is empty where the bundle does not say.
#[derive(Clone, Debug)]
pub struct PodIdentity {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub container: String,
}

impl PodIdentity {
    /// Fails where the two engines' keys disagree, because the pod has then forged one of them.
    pub fn of(bundle: &View) -> Result<Self> {
        let read = |[first, second]: Keys| match (
            bundle.annotations.get(first),
            bundle.annotations.get(second),
        ) {
            (Some(a), Some(b)) if a != b => {
                bail!("{first} and {second} disagree; remove the one that the pod sets")
            }
            (a, b) => Ok(a.or(b).cloned().unwrap_or_default()),
        };
        Ok(Self {
            uid: read(POD_UID)?,
            namespace: read(NAMESPACE)?,
            name: read(POD_NAME)?,
            container: read(CONTAINER_NAME)?,
        })
    }

    /// The `CNI_ARGS` that tell a CNI plugin which pod it is serving.
    pub fn cni_args(&self) -> String {
        let [uid, namespace, name] =
            [&self.uid, &self.namespace, &self.name].map(|value| value.replace([';', '='], ""));
        format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"
        )
    }
}

pub fn is_pod(bundle: &View) -> bool {
    first_of(bundle, POD_UID).is_some()
        || first_of(bundle, NAMESPACE).is_some()
        || bundle.annotations.contains_key(CONTAINER_TYPE)
        || bundle.linux.cgroups_path.contains("kubepods")
}

pub fn is_sandbox(bundle: &View) -> bool {
    let annotation = |key| bundle.annotations.get(key).map(String::as_str);
    annotation(CONTAINER_TYPE) == Some("sandbox") || annotation(CRIO_CONTAINER_NAME) == Some("POD")
}

/// The name is not checked for forgery, so it may only be used to choose among the pod's annotations.
pub fn container_name(bundle: &View) -> Option<&str> {
    first_of(bundle, CONTAINER_NAME)
}

pub fn sandbox_id(bundle: &View) -> Option<&str> {
    if is_pod(bundle) { first_of(bundle, SANDBOX_ID) } else { None }
}

fn first_of(bundle: &View, keys: Keys) -> Option<&str> {
    keys.iter().find_map(|key| bundle.annotations.get(*key)).map(String::as_str)
}
