//! The formats that describe a macvlan or ipvlan link: `Attachment` tells a hook to make one, and
//! `LedgerEntry` is stored on disk for each one that was made.

use std::path::PathBuf;

use gpushim_config::LinkMode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const LEDGER_FORMAT: u32 = 1;

/// A link to make in a container's network namespace.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Attachment {
    pub parent: String,
    pub name: String,
    pub mode: LinkMode,
    /// The CNI IPAM plugin, and the `ipam` object to give it.
    pub plugin: PathBuf,
    pub ipam: Value,
    /// `CNI_ARGS`, which tell a cluster-wide IPAM plugin which pod it is serving.
    pub args: String,
    /// The file that keeps the namespace alive, if the engine has made one.
    #[serde(default)]
    pub pinned_at: Option<PathBuf>,
}

/// The interface index that a child of this host interface has in every namespace. Links are found by
/// index, because a container can change a link's name and addresses but not its index.
pub fn child_index(parent_index: u32) -> u32 {
    parent_index + 20_000
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LedgerEntry {
    pub format: u32,
    pub stage: Stage,
    /// The kernel's ID for the link's namespace, as seen from the host's.
    pub namespace_id: i32,
    pub index: u32,
    /// The key of the container that made the namespace, if that is known.
    pub owner: Option<String>,
    pub lease: Lease,
    /// Set for a lease that itself keeps the namespace alive. The engine has finished with the
    /// namespace once this file is gone.
    pub pinned_at: Option<PathBuf>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// The link is being made. If another process takes the ledger's lock and finds this stage, the
    /// process that was making the link has died.
    Attaching,
    Attached,
    /// The link is gone, but its lease could not be freed. The namespace's ID may have been reused.
    Unlinked,
}

/// The inputs of a call to an IPAM plugin. They are stored because CNI requires the same ones to free
/// a lease as were used to take it.
#[derive(Debug, Deserialize, Serialize)]
pub struct Lease {
    pub plugin: PathBuf,
    /// The network configuration for the plugin's standard input.
    pub network: Value,
    #[serde(rename = "holder")]
    pub container_id: String,
    pub interface: String,
    pub args: String,
}
