//! The prestart hook of NVIDIA's toolkit. `docker --gpus` will not work without a program of that
//! name, so a link to us stands in for it. gpushim drops the hook; any other runtime runs it.

use std::path::Path;

use anyhow::{Result, ensure};

use super::State;
use crate::node::gpu::Vendor;
use crate::request::variable_of;

pub const HOOK_NAME: &str = "nvidia-container-runtime-hook";

pub fn is_hook(program: &Path) -> bool {
    [HOOK_NAME, "nvidia-container-toolkit"].iter().any(|name| program.ends_with(name))
}

pub fn stand_in() -> Result<()> {
    let container = State::read().and_then(|state| state.container());
    // A hooks folder can have this called for every container, and most ask for nothing.
    let asks_nothing = container.is_ok_and(|container| {
        let value = container.bundle.process.env.get(variable_of(Vendor::Nvidia));
        ["", "void"].contains(&&*value.unwrap_or_default().trim().to_ascii_lowercase())
    });
    ensure!(
        asks_nothing,
        "this container asks for GPUs under a runtime that cannot give them; add `--runtime gpushim`, \
         or make that the default with `gpushimctl install docker --default`"
    );
    Ok(())
}
