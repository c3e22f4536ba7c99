//! Requests by CDI name.

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{QualifiedName, Registry};
use gpushim_config::{Gpus, words};

use super::asked::Asked;
use crate::container::Container;
use crate::vendor::Vendor;
use crate::wire::spec::{GPU_KIND, is_generated};

const ANNOTATION_PREFIX: &str = "cdi.k8s.io/";
const MAX_NAMES: usize = 4096;

pub fn names_in_annotations(container: &Container) -> Result<Vec<QualifiedName>> {
    let mut names = Vec::new();
    for (key, value) in &container.bundle.annotations {
        if !key.trim().to_ascii_lowercase().starts_with(ANNOTATION_PREFIX) {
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
    name.kind == GPU_KIND || (name.kind.ends_with("/gpu") && Vendor::of_domain(name).is_some())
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
