//! Finding the state of a container that exists, and telling lost state from none.

use anyhow::{Context, Result};
use gpushim_core::wire::state::ContainerState;
use gpushim_host::log::PassOver;
use gpushim_host::runtime_state::{Edit, RuntimeState};
use gpushim_host::state::ContainerStore;

use crate::command_line::CommandLine;

/// Returns `None` for a container that gpushim has not edited.
pub fn read(
    id: &str,
    line: &CommandLine,
    existing: Option<&RuntimeState>,
) -> Result<Option<ContainerState>> {
    let Some(existing) = existing else {
        // The runtime is one whose files gpushim cannot read, or it has no such container.
        let store = ContainerStore::under(line.root).pass_over("the state directory");
        return store.map_or(Ok(None), |store| store.read(id));
    };
    let Some(Edit { location, fingerprint }) = existing.edit()? else { return Ok(None) };
    let store = ContainerStore { location };
    // Two starts with one ID may both have written the state, though the runtime let only one through.
    let state = store.read(id)?.filter(|state| state.fingerprint == fingerprint);
    state.map(Some).with_context(|| {
        format!(
            "container {id} has devices from gpushim, but its state is missing from {}, so gpushim \
             cannot tell which are its own; restart it",
            store.location.state_dir.display()
        )
    })
}
