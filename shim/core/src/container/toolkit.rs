//! The prestart hook of NVIDIA's container toolkit, which `docker --gpus` adds to a bundle.

use std::path::Path;

use gpushim_cdi::bundle::view::Hook;

/// Docker refuses `--gpus` unless a program of this name is on its PATH.
pub const HOOK_NAME: &str = "nvidia-container-runtime-hook";

pub fn is_hook(program: &Path) -> bool {
    [HOOK_NAME, "nvidia-container-toolkit"].iter().any(|name| program.ends_with(name))
}

/// Whether a hook runs `nvidia-container-cli`, as `--gpus` makes it do under `ctr` and `nerdctl`.
pub fn runs_cli(hook: &Hook) -> bool {
    let mut words = hook.args.iter().map(Path::new).chain([hook.path.as_path()]);
    words.any(|word| word.ends_with("nvidia-container-cli"))
}
