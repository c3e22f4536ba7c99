//! Recognising a Kubernetes pod's container.

use gpushim_cdi::bundle::View;

/// Keys that containerd or CRI-O always set. CRI-O's container type is not among them, as Podman
/// sets it too.
const POD_KEYS: [&str; 4] = [
    "io.kubernetes.cri.container-type",
    "io.kubernetes.cri.sandbox-uid",
    "io.kubernetes.pod.uid",
    "io.kubernetes.pod.namespace",
];

pub fn is_pod(bundle: &View) -> bool {
    POD_KEYS.iter().any(|key| bundle.annotations.contains_key(*key))
        || bundle.linux.cgroups_path.contains("kubepods")
}
