//! The CDI specs that `gpushimctl generate` writes, and how to recognise them.

use std::path::Path;

use gpushim_cdi::{Spec, SpecFile};

use super::hook::calls_gpushim;

pub const GPU_KIND: &str = "gpushim.io/gpu";
pub const RDMA_KIND: &str = "gpushim.io/rdma";
/// Apptainer takes a bind into this directory for a library, and puts it on `LD_LIBRARY_PATH`.
pub const APPTAINER_LIB_DIR: &str = "/.singularity.d/libs";

pub fn generated_file_name(kind: &str) -> String {
    format!("gpushim-{}.json", kind.replace('/', "-"))
}

/// A generated spec is known by its hook or its binds even after it is renamed. A spec for AMD GPUs has
/// neither, and is known only by its file name.
pub fn is_generated(file: &SpecFile) -> bool {
    let is_ours = |path: &Path| path.starts_with("/var/lib/gpushim");
    file.path.ends_with(generated_file_name(&file.spec.kind))
        || file.spec.container_edits.hooks.iter().any(calls_gpushim)
        || apptainer_libraries(&file.spec).any(is_ours)
}

/// The host's files that a spec without hooks mounts as libraries.
pub fn apptainer_libraries(spec: &Spec) -> impl Iterator<Item = &Path> {
    let mounts = spec.container_edits.mounts.iter();
    let libraries = mounts.filter(|mount| mount.container_path.starts_with(APPTAINER_LIB_DIR));
    libraries.map(|mount| mount.host_path.as_path())
}
