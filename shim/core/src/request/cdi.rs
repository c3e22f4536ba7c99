//! Requests by CDI name.

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{QualifiedName, Registry};
use gpushim_config::{Gpus, words};

use super::asked::Asked;
use crate::container::kubernetes;
use crate::start::Start;
use crate::vendor::Vendor;
use crate::wire::spec::{GPU_KIND, is_generated};

/// NVIDIA's GPU Operator uses the second prefix.
const ANNOTATION_PREFIXES: [&str; 2] = ["cdi.k8s.io/", "nvidia.cdi.k8s.io/"];
/// The start of a key that the toolkit's NRI plugin applies to one container of a pod.
const ONE_CONTAINER_PREFIX: &str = "nvidia.cdi.k8s.io/container.";
/// The kind for which NVIDIA's runtime needs no spec file.
const TOOLKIT_KIND: &str = "runtime.nvidia.com/gpu";
/// The classes in which the vendors' toolkits describe GPUs and their companions.
const TOOLKIT_CLASSES: [&str; 8] = [
    "gpu",
    "gpu.coherent",
    "gpu.noncoherent",
    "gds",
    "gdrcopy",
    "mofed",
    "nvswitch",
    "imex-channel",
];
const MAX_NAMES: usize = 4096;

pub fn is_annotation(key: &str) -> bool {
    let key = key.trim().to_ascii_lowercase();
    ANNOTATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

pub fn names_in_annotations(start: &Start) -> Result<Vec<QualifiedName>> {
    names_for(start, kubernetes::container_name(&start.container.bundle))
}

/// The names in the annotations that name no container.
pub fn names_for_whole_pod(start: &Start) -> Result<Vec<QualifiedName>> {
    names_for(start, None)
}

fn names_for(start: &Start, this_container: Option<&str>) -> Result<Vec<QualifiedName>> {
    let mut names = Vec::new();
    for (key, value) in start.annotations() {
        let only_for = key.trim().strip_prefix(ONE_CONTAINER_PREFIX);
        if !is_annotation(key) || (only_for.is_some() && only_for != this_container) {
            continue;
        }
        for word in words::split(value).with_context(|| key.clone())? {
            names.push(word.parse().with_context(|| key.clone())?);
        }
        ensure!(
            names.len() <= MAX_NAMES,
            "the annotations hold over {MAX_NAMES} CDI names; name fewer"
        );
    }
    Ok(names)
}

pub fn is_gpu(name: &QualifiedName) -> bool {
    image_may_name(name) && name.kind.contains("/gpu")
}

/// Whether a name is that of a vendor's GPU or of one of its companions.
pub fn image_may_name(name: &QualifiedName) -> bool {
    let class = name.kind.rsplit('/').next().unwrap_or_default();
    name.kind == GPU_KIND || (Vendor::of_domain(name).is_some() && TOOLKIT_CLASSES.contains(&class))
}

/// A request's CDI names, split by whether a spec file or the GPU inventory resolves them.
#[derive(Debug, Default)]
pub struct SortedNames {
    /// Names that a spec file must define.
    pub for_spec_files: Vec<QualifiedName>,
    /// Names such as `nvidia.com/gpu=0` that are resolved from the host's GPUs, with no spec file.
    pub for_inventory: Vec<Asked<Gpus>>,
    /// The vendor of the GPUs in `for_inventory`.
    pub vendor: Option<Vendor>,
}

/// A GPU's name is resolved from the inventory unless another tool's spec file defines it. A spec
/// that `gpushimctl generate` wrote is ignored, because it is only an older copy of the inventory.
///
/// `requested` is the vendor that the rest of the request names.
pub fn sort_names(
    names: &[QualifiedName],
    registry: &Registry,
    requested: Option<Vendor>,
    default_vendor: impl Fn() -> Vendor,
) -> Result<SortedNames> {
    let mut sorted = SortedNames::default();
    for name in names {
        let vendor = match name.kind.as_str() {
            GPU_KIND => Some(default_vendor()),
            TOOLKIT_KIND => Some(Vendor::Nvidia),
            kind => Vendor::of_kind(kind),
        };
        let has_other_spec =
            registry.file_for(name).is_some_and(|file| !file.is_ok_and(is_generated));
        match (vendor, name.device.parse()) {
            (Some(vendor), Ok(value)) if !has_other_spec => {
                let first = requested.or(sorted.vendor).unwrap_or(vendor);
                ensure!(
                    first == vendor,
                    "{name}: a container gets one vendor's GPUs, and this one has {first}'s; ask \
                     for one kind"
                );
                sorted.vendor = Some(vendor);
                sorted.for_inventory.push(Asked { value, origin: name.to_string() });
            }
            _ => sorted.for_spec_files.push(name.clone()),
        }
    }
    Ok(sorted)
}
