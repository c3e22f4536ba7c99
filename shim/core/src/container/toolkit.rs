//! The prestart hook of NVIDIA's container toolkit, which `docker --gpus` adds to a bundle.

use std::path::Path;

/// Docker refuses `--gpus` unless a program of this name is on its PATH.
pub const HOOK_NAME: &str = "nvidia-container-runtime-hook";

pub fn is_hook(program: &Path) -> bool {
    [HOOK_NAME, "nvidia-container-toolkit"].iter().any(|name| program.ends_with(name))
}
