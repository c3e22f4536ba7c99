//! Child links of the host's interfaces.

mod ipam;
mod ledger;
mod link;
mod netlink;
mod pool;

use std::fs::File;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow};
use gpushim_config::LinkMode;
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

pub use self::ledger::Ledger;
pub use self::pool::Pool;

/// A link to make in a container's namespace.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Attachment {
    pub parent: String,
    pub name: String,
    pub mode: LinkMode,
    /// The CNI IPAM plugin, and the `ipam` object to give it.
    pub plugin: PathBuf,
    pub ipam: serde_json::Value,
    /// `CNI_ARGS`, by which a cluster's IPAM knows a pod.
    pub args: String,
    /// The file that keeps the namespace alive, where an engine has made one for it.
    #[serde(default)]
    pub pinned_at: Option<PathBuf>,
}

/// The index that our child of a host interface has in every namespace. A container can rename a
/// link and change its addresses, but not this.
pub fn child_index(parent_index: u32) -> u32 {
    parent_index + 20_000
}

/// Runs `work` in a network namespace, on a thread of its own so that ours never changes.
pub fn within<T: Send>(namespace: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let entered = || {
        setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the network namespace")?;
        work()
    };
    thread::scope(|scope| scope.spawn(entered).join()).map_err(|_| anyhow!("a thread panicked"))?
}
