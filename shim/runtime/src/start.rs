//! `start`, at which Podman can show a container's warnings to the user.

use anyhow::Result;
use gpushim_core::container::engine;
use gpushim_host::log;
use gpushim_host::state::ContainerStore;

use crate::command_line::CommandLine;

/// `podman run` attaches to the container after `create`, so the warnings that were printed then are only
/// in its log. It runs `start` on the user's own standard error, and unlike CRI-O it passes no `--root`.
pub fn repeat_warnings(id: &str, line: &CommandLine) -> Result<()> {
    if line.root.is_none()
        && let Some(mut state) = ContainerStore::under(None)?.read(id)?
        && state.config.parent().is_some_and(engine::is_podmans_or_crios)
    {
        state.decisions.retain(|decision| decision.warning);
        log::show_warnings_to_container();
        log::decisions(&state.decisions);
    }
    Ok(())
}
