//! The prestart hook of NVIDIA's toolkit. `docker --gpus` will not work without a program of that
//! name, so a link to us stands in for it. gpushim drops the hook; any other runtime runs it.

use std::path::Path;

use anyhow::{Result, ensure};

use super::State;
use crate::request::asks_for_nvidia;

pub const HOOK_NAME: &str = "nvidia-container-runtime-hook";

pub fn is_hook(program: &Path) -> bool {
    [HOOK_NAME, "nvidia-container-toolkit"].iter().any(|name| program.ends_with(name))
}

#[inline(never)]
pub fn stand_in() -> Result<()> {
    let container = State::read().and_then(|state| state.container());
    // A hooks folder can have this called for every container, and most ask for nothing.
    ensure!(
        container.and_then(|container| asks_for_nvidia(&container)).is_ok_and(|asks| !asks),
        "this container asks for GPUs under a runtime that cannot give them; add `--runtime gpushim`, \
         or make that the default with `gpushimctl install docker --default`"
    );
    Ok(())
}
