//! The ledger of the links that gpushim has attached on this host, and of their leases.
//!
//! A link belongs to its network namespace, and not to a container. Its entry is written before the link
//! is made, and removed after its lease is freed. A later call can therefore reclaim whatever a
//! killed hook has left.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::link::{Attachment, LEDGER_FORMAT, LedgerEntry, Stage, child_index};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::net::if_::if_nametoindex;
use serde::Deserialize;

use super::netlink::Netlink;
use super::{ipam, link};
use crate::log::PassOver;
use crate::system::files::{attribute, create_dir, names_in};
use crate::system::lock::lock;
use crate::system::netns::within;
use crate::system::replace::{Access, replace};

/// The timeout for an attempt to free a lease that will be repeated later if it fails.
const RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// The open ledger. It holds the ledger's lock until it is dropped.
pub struct Ledger {
    dir: PathBuf,
    host: Netlink,
    _lock: File,
}

/// The namespace that links are being attached to.
struct Namespace<'a> {
    path: &'a Path,
    file: File,
    netlink: Netlink,
    /// Tells the namespace from every other, on any host and after any boot.
    unique_name: String,
    id: i32,
    owner: Option<&'a str>,
}

impl Ledger {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let dir = state_dir.join("net");
        create_dir(&dir.join("links"), 0o700)?;
        let lock = lock(&dir.join("lock"), 3 * ipam::TIMEOUT)?;
        // Plugins inherit the lock. If gpushim is killed, its plugin must finish before anyone else
        // reclaims the lease.
        fcntl(&lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(Self { dir, host: Netlink::open()?, _lock: lock })
    }

    /// Whether `owner`'s namespace has a link. Every `delete` asks this, so it takes no lock.
    pub fn has_links_of(state_dir: &Path, owner: &str) -> bool {
        let links = state_dir.join("net/links");
        let is_owners = |name: &String| {
            read(&links.join(name)).is_some_and(|entry| entry.owner.as_deref() == Some(owner))
        };
        names_in(&links).iter().any(is_owners)
    }

    /// Gives the namespace at `path` each of `attachments` that it lacks. If one fails, none is kept.
    pub fn attach(
        &self,
        attachments: &[Attachment],
        path: &Path,
        owner: Option<&str>,
    ) -> Result<()> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let netlink = within(&file, || Ok(Netlink::open()?))?;
        let cookie = netlink.namespace_cookie().context("gpushim needs Linux 5.14 or later")?;
        let boot_id = attribute("/proc/sys/kernel/random/boot_id").unwrap_or("netns".into());
        let id = self.host.namespace_id(&file)?;
        let unique_name = format!("{boot_id}-{cookie}");
        let namespace = Namespace { path, file, netlink, unique_name, id, owner };

        // This must come after the namespace has its ID and before it has a link. The ID may be that of
        // a namespace that has just died, whose entry would then seem to be in use again.
        self.release(None).pass_over("cannot reclaim an old lease");
        let mut added = Vec::new();
        for attachment in attachments {
            let path = self.dir.join(format!("links/{cookie}-{}", attachment.parent));
            if read(&path).is_some_and(|entry| entry.stage == Stage::Attached) {
                continue;
            }
            added.push(path.clone());
            if let Err(error) = self.attach_one(attachment, &namespace, &path) {
                for path in &added {
                    self.reclaim(path, |_| true).pass_over("cannot roll a link back");
                }
                return Err(error.context(format!("cannot attach {}", attachment.parent)));
            }
        }
        Ok(())
    }

    /// Deletes the links of `owner`'s namespace, and frees every lease whose link is gone. It continues
    /// after a failure, and returns the first error.
    pub fn release(&self, owner: Option<&str>) -> Result<()> {
        let links = self.dir.join("links");
        let is_owners = |entry: &LedgerEntry| owner.is_some() && entry.owner.as_deref() == owner;
        // Retrying leases with a plugin that hangs would keep the lock from other starts, so retries
        // stop at a deadline.
        let deadline = Instant::now() + RETRY_TIMEOUT;
        // Each call starts at a different entry. If a hanging entry always came first, the entries
        // after it would never be retried.
        let mut names = names_in(&links);
        let first = std::process::id() as usize % names.len().max(1);
        names.rotate_left(first);

        let mut outcome = Ok(());
        for path in names.iter().map(|name| links.join(name)) {
            let is_first_attempt =
                || read(&path).is_some_and(|entry| entry.stage != Stage::Unlinked);
            if Instant::now() < deadline || is_first_attempt() {
                outcome = outcome.and(self.reclaim(&path, is_owners));
            }
        }
        outcome
    }

    fn attach_one(
        &self,
        attachment: &Attachment,
        namespace: &Namespace,
        path: &Path,
    ) -> Result<()> {
        let Attachment { name, mode, .. } = attachment;
        let parent = if_nametoindex(attachment.parent.as_str())?;
        let index = child_index(parent);
        let lease =
            ipam::new_lease(attachment, namespace.unique_name.clone(), &self.dir.join("leases"));
        let mut entry = LedgerEntry {
            format: LEDGER_FORMAT,
            stage: Stage::Attaching,
            namespace_id: namespace.id,
            index,
            owner: namespace.owner.map(String::from),
            pinned_at: if ipam::is_dhcp(&lease) { attachment.pinned_at.clone() } else { None },
            lease,
        };
        write(path, &entry)?;
        self.host.add_child(parent, index, name, *mode, &namespace.file).with_context(|| {
            format!(
                "cannot make the link {name} (it needs the {} module, and a parent that is in no bond \
                 or bridge and has no child of another mode)",
                mode.name()
            )
        })?;
        let leased = ipam::take(&entry.lease, namespace.path)
            .context("no address (if the pool is full, give the [[network]] a larger one)")?;
        link::configure(&namespace.file, &namespace.netlink, index, attachment, &leased)?;
        entry.stage = Stage::Attached;
        write(path, &entry)
    }

    /// Removes the entry at `path` with its link and lease. An entry that is still in use is removed
    /// only if `must_go` says so.
    fn reclaim(&self, path: &Path, must_go: impl Fn(&LedgerEntry) -> bool) -> Result<()> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let bytes = fs::read(path)?;
        // Nobody writes without the lock, so a file that cannot be parsed was left by a killed writer.
        let Ok(Versioned { format }) = serde_json::from_slice(&bytes) else {
            return Ok(fs::remove_file(path)?);
        };
        ensure!(format == LEDGER_FORMAT, "{} is from a newer gpushim", path.display());
        let mut entry: LedgerEntry = serde_json::from_slice(&bytes)?;

        if entry.stage != Stage::Unlinked && self.host.has_link(entry.namespace_id, entry.index)? {
            let is_gone = |pin: &PathBuf| pin.try_exists().is_ok_and(|exists| !exists);
            let is_in_use =
                entry.stage == Stage::Attached && !entry.pinned_at.as_ref().is_some_and(is_gone);
            if is_in_use && !must_go(&entry) {
                return Ok(());
            }
            if ipam::is_dhcp(&entry.lease) {
                ipam::free(&entry.lease, RETRY_TIMEOUT).pass_over("cannot return a DHCP lease");
            }
            self.host.delete_link(entry.namespace_id, entry.index)?;
        }
        let timeout = if entry.stage == Stage::Unlinked { RETRY_TIMEOUT } else { ipam::TIMEOUT };
        if let Err(error) = ipam::free(&entry.lease, timeout) {
            entry.stage = Stage::Unlinked;
            write(path, &entry)?;
            return Err(error);
        }
        Ok(fs::remove_file(path)?)
    }
}

fn read(path: &Path) -> Option<LedgerEntry> {
    let bytes = fs::read(path).pass_over(path.display())?;
    serde_json::from_slice(&bytes).pass_over(path.display())
}

fn write(path: &Path, entry: &LedgerEntry) -> Result<()> {
    replace(path, &serde_json::to_vec(entry)?, Access::PRIVATE)
        .with_context(|| format!("cannot write {}", path.display()))
}
