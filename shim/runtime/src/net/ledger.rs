//! The links that we have attached on this node, and their leases.
//!
//! A link belongs to its network namespace, not to a container. An entry is written before its link
//! is made and removed after its lease is freed, so whatever a killed hook leaves can be reclaimed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpushim_cdi::files::{self, Access};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::net::if_::if_nametoindex;
use serde::{Deserialize, Serialize};

use super::ipam::{Lease, PATIENCE};
use super::netlink::Netlink;
use super::{Attachment, child_index, link, within};
use crate::state;
use crate::sys::{attribute, names_in};

const FORMAT: u32 = 1;
/// For freeing a lease where there will be another try.
const RETRY_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    format: u32,
    stage: Stage,
    namespace_id: i32,
    index: u32,
    /// The container that made the namespace, if we know of one.
    owner: Option<String>,
    lease: Lease,
    /// Set where the lease itself keeps the namespace alive: the engine is done when this is gone.
    pinned_at: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
enum Stage {
    /// Whoever finds this under the lock knows that its writer died.
    Attaching,
    Attached,
    /// Only the lease is left. The namespace's ID may be another's by now.
    Unlinked,
}

/// Holds the node's network lock for as long as it lives.
pub struct Ledger {
    dir: PathBuf,
    host: Netlink,
    _lock: File,
}

struct Target<'a> {
    path: &'a Path,
    file: File,
    netlink: Netlink,
    /// Tells the namespace from every other, on any node and after any boot.
    name: String,
    id: i32,
    owner: Option<&'a str>,
}

impl Ledger {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let dir = state_dir.join("net");
        state::create_dir(&dir.join("links"), 0o700)?;
        let lock = state::lock(&dir.join("lock"), 3 * PATIENCE)?;
        // A plugin holds it too: one that outlives us must finish before its lease is reclaimed.
        fcntl(&lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(Self { dir, host: Netlink::open()?, _lock: lock })
    }

    /// Whether a link is attached in `owner`'s namespace. It takes no lock, as every delete asks.
    pub fn has_links_of(state_dir: &Path, owner: &str) -> bool {
        let links = state_dir.join("net/links");
        let is_owners = |name: &String| {
            read(&links.join(name)).is_ok_and(|entry| entry.owner.as_deref() == Some(owner))
        };
        names_in(&links).iter().any(is_owners)
    }

    /// Gives the namespace at `path` those of `attachments` that it lacks: all of them, or none.
    pub fn attach(
        &self,
        attachments: &[Attachment],
        path: &Path,
        owner: Option<&str>,
    ) -> Result<()> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let netlink = within(&file, || Ok(Netlink::open()?))?;
        let cookie = netlink.namespace_cookie().context("gpushim needs Linux 5.14 or later")?;
        let name = format!(
            "{}-{cookie}",
            attribute("/proc/sys/kernel/random/boot_id").unwrap_or("netns".into())
        );
        let target =
            Target { path, name, id: self.host.namespace_id(&file)?, file, netlink, owner };

        // Only now: the ID may be that of a namespace that has just died, and whose entry would pass
        // for ours once we had a link. A lease that cannot be freed is no reason to refuse another.
        let _ = self.release(None);
        let mut added = Vec::new();
        for attachment in attachments {
            let path = self.dir.join(format!("links/{cookie}-{}", attachment.parent));
            if read(&path).is_ok_and(|entry| entry.stage == Stage::Attached) {
                continue;
            }
            added.push(path.clone());
            if let Err(error) = self.attach_one(attachment, &target, &path) {
                for path in &added {
                    let _ = self.settle(path, |_| true);
                }
                return Err(error.context(format!("cannot attach {}", attachment.parent)));
            }
        }
        Ok(())
    }

    /// Frees the leases whose links are gone, after deleting the links of `owner`'s namespace.
    /// It goes on past a failure, and reports the first.
    pub fn release(&self, owner: Option<&str>) -> Result<()> {
        let links = self.dir.join("links");
        let ends = |entry: &Entry| owner.is_some() && entry.owner.as_deref() == owner;
        // Leases that a hanging plugin cannot free must not keep the lock from other starts.
        let deadline = Instant::now() + RETRY_PATIENCE;
        let settle = |name: &String| {
            let path = links.join(name);
            match Instant::now() < deadline
                || read(&path).is_ok_and(|entry| entry.stage != Stage::Unlinked)
            {
                true => self.settle(&path, ends),
                false => Ok(()),
            }
        };
        // Nor may one of them always come first.
        let mut names = names_in(&links);
        let first = std::process::id() as usize % names.len().max(1);
        names.rotate_left(first);
        let results: Vec<_> = names.iter().map(settle).collect();
        results.into_iter().collect()
    }

    fn attach_one(&self, attachment: &Attachment, target: &Target, path: &Path) -> Result<()> {
        let Attachment { name, mode, .. } = attachment;
        let parent = if_nametoindex(attachment.parent.as_str())?;
        let index = child_index(parent);
        let lease = Lease::new(attachment, target.name.clone(), &self.dir.join("leases"));
        let mut entry = Entry {
            format: FORMAT,
            stage: Stage::Attaching,
            namespace_id: target.id,
            index,
            owner: target.owner.map(String::from),
            pinned_at: attachment.pinned_at.clone().filter(|_| lease.is_held_from_inside()),
            lease,
        };
        write(path, &entry)?;
        self.host.add_child(parent, index, name, *mode, &target.file).with_context(|| {
            let mode = mode.name();
            format!("cannot make the link {name} (it needs the {mode} module, and a parent that is in no bond or bridge and has no child of another mode)")
        })?;
        let granted = entry.lease.take(target.path);
        let granted = granted
            .context("no address (if the pool is full, give the [[network]] a larger one)")?;
        link::configure(&target.file, &target.netlink, index, attachment, &granted)?;
        entry.stage = Stage::Attached;
        write(path, &entry)
    }

    /// Removes an entry, with its link and lease, unless it is in use and `ends` lets it be.
    fn settle(&self, path: &Path, ends: impl Fn(&Entry) -> bool) -> Result<()> {
        // No writer is at work, so what cannot be parsed is a killed one's draft.
        let bytes = fs::read(path)?;
        let Ok(Versioned { format }) = serde_json::from_slice(&bytes) else {
            return Ok(fs::remove_file(path)?);
        };
        ensure!(format == FORMAT, "{} is from a newer gpushim", path.display());
        let mut entry: Entry = serde_json::from_slice(&bytes)?;
        let is_unpinned = || {
            entry.pinned_at.as_ref().is_some_and(|pin| pin.try_exists().is_ok_and(|there| !there))
        };
        if entry.stage != Stage::Unlinked && self.host.has_link(entry.namespace_id, entry.index)? {
            if entry.stage == Stage::Attached && !ends(&entry) && !is_unpinned() {
                return Ok(());
            }
            if entry.lease.is_held_from_inside() {
                let _ = entry.lease.free(RETRY_PATIENCE);
            }
            self.host.delete_link(entry.namespace_id, entry.index)?;
        }
        let patience = if entry.stage == Stage::Unlinked { RETRY_PATIENCE } else { PATIENCE };
        if let Err(error) = entry.lease.free(patience) {
            entry.stage = Stage::Unlinked;
            return write(path, &entry).and(Err(error));
        }
        Ok(fs::remove_file(path)?)
    }
}

fn read(path: &Path) -> Result<Entry> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn write(path: &Path, entry: &Entry) -> Result<()> {
    files::replace(path, &serde_json::to_vec(entry)?, Access::PRIVATE)
        .with_context(|| format!("cannot write {}", path.display()))
}
