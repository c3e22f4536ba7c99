//! The names of the CDI specs that `gpushimctl generate` writes.

use gpushim_cdi::SpecFile;

use super::hook::calls_gpushim;

pub const GPU_KIND: &str = "gpushim.io/gpu";
pub const RDMA_KIND: &str = "gpushim.io/rdma";

pub fn generated_file_name(kind: &str) -> String {
    format!("gpushim-{}.json", kind.replace('/', "-"))
}

/// A generated spec is known by its hook even after it is renamed. A spec for AMD GPUs has no hook,
/// and is known only by its file name.
pub fn is_generated(file: &SpecFile) -> bool {
    file.path.ends_with(generated_file_name(&file.spec.kind))
        || file.spec.container_edits.hooks.iter().any(calls_gpushim)
}
