//! `delete`: releasing a pod's links when its sandbox goes.

use anyhow::Result;
use gpushim_host::net::Ledger;
use gpushim_host::runtime::Runtime;
use gpushim_host::state::ContainerStore;

use crate::command_line::CommandLine;

/// A pod's containers attach links to the sandbox's namespace. The sandbox is never edited, so it has no
/// poststop hook to release them. Whatever fails here is reclaimed when a link is next attached.
pub fn release_pod_links(id: &str, line: &CommandLine, runtime: &Runtime) -> Result<()> {
    let store = ContainerStore::under(line.root)?;
    let (state_dir, owner) = (&store.location.state_dir, store.location.key(id));
    if store.has(id) || !Ledger::has_links_of(state_dir, &owner) {
        return Ok(());
    }
    // The runtime may still refuse to delete a sandbox that is running.
    if runtime.state(id, line.root).is_some_and(|state| state["status"] == "stopped") {
        Ledger::open(state_dir)?.release(&owner)?;
    }
    Ok(())
}
