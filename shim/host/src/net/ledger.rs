//! The ledger of the links that gpushim has attached on this host, and of their leases.
//!
//! A link belongs to its network namespace, and not to a container. Its entry is written before the link
//! is made, and removed after its lease is freed. A later call can therefore reclaim whatever a
//! killed hook has left. Each entry has its own lock, so a slow plugin holds up no other entry.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::hash::stable_hash;
use gpushim_core::wire::link::{LEDGER_FORMAT, LedgerEntry, Ownership, Stage};
use serde::Deserialize;

use super::netlink::Netlink;
use crate::log::PassOver;
use crate::system::files::{create_dir, names_in};
use crate::system::lock::lock_byte;
use crate::system::replace::{Access, replace};
use crate::system::trust;

const LINKS: &str = "net/links";

pub struct Ledger {
    pub(super) state_dir: PathBuf,
    pub(super) host: Netlink,
}

/// The right to change the entry of one name, which need not exist yet.
pub(super) struct Slot {
    path: PathBuf,
    _lock: File,
}

impl Ledger {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let links = state_dir.join(LINKS);
        create_dir(&links, 0o700)?;
        // An entry names a program for root to run.
        trust::check(&links).context("cannot trust the ledger of links")?;
        Ok(Self { state_dir: state_dir.into(), host: Netlink::open()? })
    }

    /// Whether `owner`'s namespace has a link. Every `delete` asks this, so it creates nothing.
    pub fn has_links_of(state_dir: &Path, owner: &str) -> bool {
        entries(state_dir, "").any(|(_, entry)| entry.owner.as_deref() == Some(owner))
    }

    /// The links that gpushim has attached to the calling thread's namespace. Each has the index of its
    /// parent, and its current name.
    pub fn links_here(state_dir: &Path) -> Result<Vec<(u32, String)>> {
        let netlink = Netlink::open()?;
        let mut links = Vec::new();
        for (_, entry) in entries(state_dir, &entry_name(netlink.namespace_cookie()?, "")) {
            if entry.stage != Stage::Unlinked
                && let Some(link) = netlink.link(None, entry.index)?
                && entry.ownership_of(&link) != Ownership::Foreign
            {
                links.push((entry.parent_index(), link.name));
            }
        }
        Ok(links)
    }

    /// Every entry with its name. This takes no lock, so an entry may change at any moment.
    pub(super) fn entries(&self) -> impl Iterator<Item = (String, LedgerEntry)> {
        entries(&self.state_dir, "")
    }

    pub(super) fn links_dir(&self) -> PathBuf {
        self.state_dir.join(LINKS)
    }

    /// Where `host-local` keeps its files.
    pub(super) fn leases_dir(&self) -> PathBuf {
        self.state_dir.join("net/leases")
    }

    /// Returns `None` if another process still has the entry at `deadline`.
    pub(super) fn lock(&self, name: &str, deadline: Instant) -> Result<Option<Slot>> {
        let offset = u64::from_str_radix(&stable_hash(name.as_bytes()), 16)? >> 2;
        let lock = lock_byte(&self.state_dir.join("net/lock"), offset.cast_signed(), deadline)?;
        Ok(lock.map(|lock| Slot { path: self.links_dir().join(name), _lock: lock }))
    }
}

impl Slot {
    pub fn read(&self) -> Result<Option<LedgerEntry>> {
        read(&self.path)
    }

    pub fn write(&self, entry: &LedgerEntry) -> Result<()> {
        replace(&self.path, &serde_json::to_vec(entry)?, Access::PRIVATE)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path)
            .with_context(|| format!("cannot remove {}", self.path.display()))
    }

    /// Stores an entry that has only a lease left under another name, so that its namespace can have a
    /// new link on the same parent.
    pub fn set_aside(&self, entry: &LedgerEntry) -> Result<()> {
        self.write(entry)?;
        let lease = format!("{} {}", entry.lease.container_id, entry.lease.interface);
        let aside = self.path.with_file_name(format!("lease-{}", stable_hash(lease.as_bytes())));
        fs::rename(&self.path, &aside).with_context(|| format!("cannot write {}", aside.display()))
    }
}

/// The name of the entry for the child of `parent` in the namespace that has this cookie.
pub(super) fn entry_name(cookie: u64, parent: &str) -> String {
    format!("{cookie}-{parent}")
}

fn entries(state_dir: &Path, prefix: &str) -> impl Iterator<Item = (String, LedgerEntry)> + use<> {
    let links = state_dir.join(LINKS);
    let mut names = names_in(&links);
    // A name that starts with a dot is a writer's temporary file.
    names.retain(|name| name.starts_with(prefix) && !name.starts_with('.'));
    names.into_iter().filter_map(move |name| {
        let entry = read(&links.join(&name)).pass_over(&name)??;
        Some((name, entry))
    })
}

/// A damaged file counts as no entry, because it tells of neither a link nor a lease.
fn read(path: &Path) -> Result<Option<LedgerEntry>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if let Some(Versioned { format }) = serde_json::from_slice(&bytes).pass_over(path.display()) {
        ensure!(format == LEDGER_FORMAT, "{} is from a newer gpushim", path.display());
    }
    Ok(serde_json::from_slice(&bytes).pass_over(path.display()))
}
