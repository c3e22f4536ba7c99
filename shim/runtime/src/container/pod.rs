//! The signs in a bundle that it is a Kubernetes pod's.

use gpushim_cdi::bundle::View;

/// The keys that containerd and CRI-O write last: the pod's UID, namespace and name, and the
/// container's name. Under either, a pod may be able to imitate the other's.
pub(crate) const IDENTITY_KEYS: [[&str; 4]; 2] = [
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
