//! Standing in for the prestart hook of NVIDIA's toolkit, without which Docker refuses `--gpus`.

use anyhow::{Result, ensure};
use gpushim_core::request::asks_nvidias_toolkit;
use gpushim_host::log::PassOver;

use crate::oci_state::OciState;

/// gpushim removes that hook from the bundles that it edits, so this is reached only under another
/// runtime, which cannot give GPUs.
pub fn run() -> Result<()> {
    // A file in Podman's hooks directory can make Podman call this hook for every container, and
    // most containers ask for no GPU.
    let asks = OciState::read().and_then(|state| asks_nvidias_toolkit(&state.container()?));
    ensure!(
        asks.pass_over("cannot read the request") == Some(false),
        "this container asks for GPUs under a runtime that cannot give them; add `--runtime gpushim`, \
         or make that the default with `gpushimctl install docker --default`"
    );
    Ok(())
}
