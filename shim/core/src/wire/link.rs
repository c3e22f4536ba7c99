//! The formats that describe a macvlan or ipvlan link: `Attachment` tells a hook to make one, and
//! `LedgerEntry` is stored on disk for each one that was made.

use std::ops::Not;
use std::path::PathBuf;

use gpushim_config::LinkMode;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::hash::stable_hash;

pub const LEDGER_FORMAT: u32 = 1;
/// The start of each MAC address that gpushim derives from an IP address.
pub const MAC_PREFIX: [u8; 2] = [0x02, 0x67];

const CHILD_INDEX_OFFSET: u32 = 20_000;
/// The highest byte of the group of each link that gpushim makes.
const GROUP_PREFIX: u32 = 0x67;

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

/// The interface index that a child of this host interface has, unless its namespace has a link with
/// that index already. Links are found by index, because a container cannot change it.
pub fn child_index(parent_index: u32) -> u32 {
    parent_index + CHILD_INDEX_OFFSET
}

/// What tells a link that gpushim made from any other that has its index.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Mark {
    /// The link's group. Unlike an alias, the kernel sets it in the same step that makes the link.
    pub group: u32,
    /// The index of the host's interface.
    pub parent: u32,
}

impl Mark {
    /// The group contains the namespace's cookie, because a namespace's ID and inode are used again.
    pub fn new(namespace_cookie: u64, parent: u32) -> Self {
        Self { group: (GROUP_PREFIX << 24) | (namespace_cookie as u32 & 0xFF_FFFF), parent }
    }
}

/// A link as the kernel describes it.
#[derive(Debug, Default)]
pub struct Link {
    pub name: String,
    pub group: u32,
    pub mac: Vec<u8>,
    /// The index of its parent, if it is a macvlan or ipvlan link.
    pub parent: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// It may be the entry's link, from which the container has removed the mark.
    Altered,
    /// The entry's link is gone.
    Foreign,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LedgerEntry {
    pub format: u32,
    pub stage: Stage,
    /// The kernel's ID for the link's namespace, as seen from the host's.
    pub namespace_id: i32,
    pub index: u32,
    /// Earlier releases marked no link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<Mark>,
    /// The key of the container that made the namespace, if that is known.
    pub owner: Option<String>,
    /// The key of the container at whose start the link was attached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_by: Option<String>,
    pub lease: Lease,
    /// Set for a lease that itself keeps the namespace alive. The engine has finished with the
    /// namespace once this file is gone.
    pub pinned_at: Option<PathBuf>,
    /// For an unlinked entry: its link was attached, so the plugin did give the lease.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub was_granted: bool,
    /// For an unlinked entry: the last attempt to free the lease took long, so nobody waits for the next.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_slow: bool,
}

impl LedgerEntry {
    pub fn parent_index(&self) -> u32 {
        self.mark.map_or(self.index.saturating_sub(CHILD_INDEX_OFFSET), |mark| mark.parent)
    }

    /// Judges the link that now has this entry's namespace ID and index.
    pub fn ownership_of(&self, link: &Link) -> Ownership {
        if link.parent.is_none() {
            return Ownership::Foreign;
        }
        if link.group >> 24 == GROUP_PREFIX {
            let is_ours = self.mark.is_some_and(|mark| mark.group == link.group);
            return if is_ours { Ownership::Ours } else { Ownership::Foreign };
        }
        // An earlier release's link needs two of these signs. Its container may have renamed it, and the
        // kernel gives the child of a macvlan link the parent of that link.
        let has_parent = link.parent == Some(self.parent_index());
        let signs =
            [has_parent, link.name == self.lease.interface, link.mac.starts_with(&MAC_PREFIX)];
        if self.mark.is_none() && signs.into_iter().filter(|sign| *sign).count() >= 2 {
            Ownership::Ours
        } else if has_parent {
            Ownership::Altered
        } else {
            Ownership::Foreign
        }
    }

    /// Whether this entry's parent has since got a lease with other settings.
    pub fn is_superseded_by(&self, working: &[WorkingNetwork]) -> bool {
        let (parent, pool) = (self.parent_index(), self.lease.pool());
        working.iter().any(|network| network.parent == parent && network.pool != pool)
    }
}

/// A host interface whose child has just got a lease.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WorkingNetwork {
    pub parent: u32,
    pub pool: String,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// The link is being made. If another process takes the entry's lock and finds this stage, the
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

impl Lease {
    /// A name that is the same for the leases that one plugin gives with the same settings.
    pub fn pool(&self) -> String {
        stable_hash(format!("{} {}", self.plugin.display(), self.network).as_bytes())
    }
}
