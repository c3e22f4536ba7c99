//! Attaching links to a network namespace, and rolling them back if one fails.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Error, Result};
use gpushim_core::wire::link::{
    Attachment, LEDGER_FORMAT, LedgerEntry, Mark, Stage, WorkingNetwork, child_index,
};
use nix::net::if_::if_nametoindex;

use super::ledger::{Ledger, Slot, entry_name};
use super::netlink::Netlink;
use super::reclaim::Attempt;
use super::{ipam, link};
use crate::log::PassOver;
use crate::system::files::attribute;
use crate::system::netns::within;

/// The namespace that links are being attached to.
struct Namespace<'a> {
    path: &'a Path,
    file: File,
    netlink: Netlink,
    cookie: u64,
    id: i32,
    owner: Option<&'a str>,
    started_by: &'a str,
}

impl Ledger {
    /// Gives the namespace at `path` each of `attachments` that it lacks. If one fails, none is kept.
    /// `started_by` is the key of the container that is starting.
    pub fn attach(
        &self,
        attachments: &[Attachment],
        path: &Path,
        owner: Option<&str>,
        started_by: &str,
    ) -> Result<()> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let netlink = within(&file, || Ok(Netlink::open()?))?;
        let (cookie, id) = (netlink.namespace_cookie()?, self.host.namespace_id(&file)?);
        let namespace = Namespace { path, file, netlink, cookie, id, owner, started_by };

        // The pools may have no other addresses left than those of namespaces that have died.
        let pool_of = |attachment| ipam::new_lease(attachment, "", &self.leases_dir()).pool();
        let has_leftovers = self.reclaim_from(&attachments.iter().map(pool_of).collect::<Vec<_>>());
        let outcome = self.attach_all(attachments, &namespace);
        if has_leftovers || outcome.is_err() {
            self.reclaim_in_background(outcome.as_deref().unwrap_or_default());
        }
        outcome.map(drop)
    }

    fn attach_all(
        &self,
        attachments: &[Attachment],
        namespace: &Namespace,
    ) -> Result<Vec<WorkingNetwork>> {
        // The locks last until the end, or another container in the namespace could take a link for
        // attached that is then rolled back. They are taken in order, so that two starts cannot deadlock.
        let mut slots = BTreeMap::new();
        let mut parents: Vec<_> = attachments.iter().map(|attachment| &attachment.parent).collect();
        parents.sort();
        parents.dedup();
        for parent in parents {
            let deadline = Instant::now() + 2 * ipam::TIMEOUT;
            let slot = self.lock(&entry_name(namespace.cookie, parent), deadline)?;
            let busy =
                || format!("another container in this namespace is still attaching {parent}");
            slots.insert(parent, slot.with_context(busy)?);
        }

        let (mut added, mut working) = (Vec::new(), Vec::new());
        for attachment in attachments {
            let slot = &slots[&attachment.parent];
            let attached = self.is_attached(slot).and_then(|is_attached| {
                if !is_attached {
                    added.push(slot);
                    working.push(self.attach_one(attachment, namespace, slot)?);
                }
                Ok(())
            });
            if let Err(error) = attached {
                self.roll_back(&added, &error);
                return Err(error.context(format!("cannot attach {}", attachment.parent)));
            }
        }
        Ok(working)
    }

    /// If the answer is no, the slot is empty afterwards.
    fn is_attached(&self, slot: &Slot) -> Result<bool> {
        let reclaimed = self.reclaim(slot, &Attempt::brief());
        if slot.read()?.is_some() {
            return reclaimed.map(|()| true);
        }
        reclaimed.pass_over("cannot free an earlier lease");
        Ok(false)
    }

    fn roll_back(&self, added: &[&Slot], cause: &Error) {
        let attempt = Attempt { must_go: true, refusal: cause.downcast_ref(), ..Attempt::brief() };
        for slot in added {
            self.reclaim(slot, &attempt).pass_over("cannot roll a link back");
        }
    }

    fn attach_one(
        &self,
        attachment: &Attachment,
        namespace: &Namespace,
        slot: &Slot,
    ) -> Result<WorkingNetwork> {
        let Attachment { name, mode, .. } = attachment;
        let parent = if_nametoindex(attachment.parent.as_str())?;
        let mut index = child_index(parent);
        while namespace.netlink.link(None, index)?.is_some() {
            index += 1;
        }
        let mark = Mark::new(namespace.cookie, parent);
        let lease = ipam::new_lease(attachment, &new_holder(namespace)?, &self.leases_dir());
        let mut entry = LedgerEntry {
            format: LEDGER_FORMAT,
            stage: Stage::Attaching,
            namespace_id: namespace.id,
            index,
            mark: Some(mark),
            owner: namespace.owner.map(String::from),
            started_by: Some(namespace.started_by.into()),
            pinned_at: if ipam::is_dhcp(&lease) { attachment.pinned_at.clone() } else { None },
            lease,
            was_granted: false,
            is_slow: false,
        };
        slot.write(&entry)?;
        if let Err(error) = self.host.add_child(mark, index, name, *mode, &namespace.file) {
            slot.remove()?;
            return Err(error).context(format!(
                "cannot make the link {name} (it needs the {} module, and a parent that is in no bond \
                 or bridge and has no child of another mode)",
                mode.name()
            ));
        }
        let leased = ipam::take(&entry.lease, namespace.path)
            .context("no address (if the pool is full, give the [[network]] a larger one)")?;
        link::configure(&namespace.file, &namespace.netlink, index, attachment, &leased)?;
        entry.stage = Stage::Attached;
        slot.write(&entry)?;
        Ok(WorkingNetwork { parent, pool: entry.lease.pool() })
    }
}

/// A name for the holder of a lease that is unique on any host and after any boot. It differs for each
/// attempt in a namespace, or freeing an earlier attempt's lease late would free this one.
fn new_holder(namespace: &Namespace) -> Result<String> {
    let boot_id = attribute("/proc/sys/kernel/random/boot_id").unwrap_or("netns".into());
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_micros();
    Ok(format!("{boot_id}-{}-{now:x}", namespace.cookie))
}
