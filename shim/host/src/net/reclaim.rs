//! Deleting links, and freeing their leases.
//!
//! A start or a stop waits only for the plugins of its own links, and only briefly. Every other lease
//! that is due is left to a process in the background, which tries each one once and then exits.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpushim_core::wire::hook::{self, Hook};
use gpushim_core::wire::link::{LedgerEntry, Ownership, Stage, WorkingNetwork};
use nix::libc::O_NONBLOCK;

use super::ipam::{self, Refusal};
use super::ledger::{Ledger, Slot};
use crate::log::PassOver;
use crate::system::programs::current_program;
use crate::system::replace::sweep;
use crate::system::subprocess;

/// How long a start or a stop waits for leases to be freed.
const BRIEF: Duration = Duration::from_secs(5);
/// A plugin that takes this long to fail is not waited for again.
const SLOW: Duration = Duration::from_secs(1);
const PARALLEL_CALLS: usize = 16;

/// The terms on which entries are reclaimed.
pub(super) struct Attempt<'a> {
    pub deadline: Instant,
    /// The link is deleted even if it is in use.
    pub must_go: bool,
    /// How the plugin has just refused to give the lease.
    pub refusal: Option<&'a Refusal>,
    pub working: &'a [WorkingNetwork],
}

impl Attempt<'_> {
    pub fn brief() -> Self {
        Self { deadline: Instant::now() + BRIEF, must_go: false, refusal: None, working: &[] }
    }
}

impl Ledger {
    /// Deletes the links of the namespace that the container with this key made, and those that it had
    /// not finished attaching. It continues after a failure, and returns the first error.
    pub fn release(&self, key: &str) -> Result<()> {
        let mut attempt = Attempt::brief();
        let mut outcome = Ok(());
        for (name, entry) in self.entries() {
            attempt.must_go = entry.owner.as_deref() == Some(key);
            let was_interrupted =
                entry.stage == Stage::Attaching && entry.started_by.as_deref() == Some(key);
            if (attempt.must_go || was_interrupted) && !entry.is_slow {
                outcome = outcome.and(self.lock_and_reclaim(&name, attempt.deadline, &attempt));
            }
        }
        self.reclaim_in_background(&[]);
        outcome
    }

    /// The work of the process in the background. `working` are the networks that have just given a lease.
    pub fn reclaim_all(&self, working: &[WorkingNetwork]) {
        let reclaim = |name: &String| {
            let deadline = Instant::now() + ipam::TIMEOUT;
            let attempt = Attempt { deadline, working, ..Attempt::brief() };
            // Threads cannot share a netlink socket.
            Self::open(&self.state_dir)?.lock_and_reclaim(name, Instant::now() + SLOW, &attempt)
        };
        let mut due: Vec<_> = self.due().collect();
        due.sort_by_key(|(_, entry)| entry.is_slow);
        for batch in due.chunks(PARALLEL_CALLS) {
            thread::scope(|scope| {
                for (name, _) in batch {
                    scope.spawn(|| reclaim(name).pass_over("cannot reclaim a lease"));
                }
            });
        }
    }

    /// Frees the leases of `pools` that are due. Returns whether any lease is still due.
    pub(super) fn reclaim_from(&self, pools: &[String]) -> bool {
        let attempt = Attempt::brief();
        let mut has_leftovers = false;
        for (name, entry) in self.due() {
            let is_wanted = !entry.is_slow && pools.contains(&entry.lease.pool());
            let reclaim = || self.lock_and_reclaim(&name, Instant::now(), &attempt);
            has_leftovers |= !is_wanted || reclaim().pass_over("an old lease").is_none();
        }
        has_leftovers
    }

    pub(super) fn reclaim_in_background(&self, working: &[WorkingNetwork]) {
        sweep(&self.links_dir());
        let start = || {
            let hook = Hook::Reclaim { state_dir: self.state_dir.clone(), working: working.into() };
            let argument = serde_json::to_string(&hook)?;
            subprocess::detach(Command::new(current_program()?).args([hook::FLAG, &argument]))
        };
        if self.due().next().is_some() {
            start().pass_over("cannot reclaim old leases");
        }
    }

    /// The entries that are no longer in use, and that no other process is working on.
    fn due(&self) -> impl Iterator<Item = (String, LedgerEntry)> {
        self.entries().filter(|(name, entry)| {
            let is_due = || {
                let is_in_use = self.is_in_use(entry, self.ownership(entry)?);
                anyhow::Ok(!is_in_use && self.lock(name, Instant::now())?.is_some())
            };
            is_due().pass_over(name) == Some(true)
        })
    }

    fn lock_and_reclaim(&self, name: &str, lock_by: Instant, attempt: &Attempt) -> Result<()> {
        match self.lock(name, lock_by)? {
            Some(slot) => self.reclaim(&slot, attempt),
            None => Ok(()),
        }
    }

    /// Removes the slot's entry with its link and lease, unless it is in use. If the lease cannot be
    /// freed, the entry is set aside for a later attempt.
    pub(super) fn reclaim(&self, slot: &Slot, attempt: &Attempt) -> Result<()> {
        let Some(mut entry) = slot.read()? else { return Ok(()) };
        let ownership = self.ownership(&entry)?;
        // An altered link may not be deleted, so its address stays taken until its namespace dies. A
        // DHCP lease cannot wait for that, because it keeps the namespace alive.
        let is_dhcp = ipam::is_dhcp(&entry.lease);
        let must_go = attempt.must_go && (ownership != Ownership::Altered || is_dhcp);
        if self.is_in_use(&entry, ownership) && !must_go {
            return Ok(());
        }
        let started = Instant::now();
        if ownership == Ownership::Ours {
            if is_dhcp {
                ipam::free(&entry.lease, attempt.deadline).pass_over("cannot return a DHCP lease");
            }
            // The namespace's ID may have passed to another while the plugin ran.
            if !is_dhcp || self.ownership(&entry)? == Ownership::Ours {
                self.host.delete_link(entry.namespace_id, entry.index)?;
            }
        }

        entry.was_granted |= entry.stage == Stage::Attached;
        let Err(error) = ipam::free(&entry.lease, attempt.deadline) else {
            if !entry.was_granted {
                ipam::remove_unfinished_leases(&self.leases_dir(), attempt.deadline);
            }
            return slot.remove();
        };
        // A plugin that cannot use its settings has given no lease, and will never agree to free one.
        let refuses_both = attempt.refusal.is_some() && attempt.refusal == error.downcast_ref();
        if !entry.was_granted && (refuses_both || entry.is_superseded_by(attempt.working)) {
            return slot.remove();
        }
        (entry.stage, entry.is_slow) = (Stage::Unlinked, started.elapsed() >= SLOW);
        slot.set_aside(&entry)?;
        Err(error).context("cannot free a lease now, so a later start or stop will try again")
    }

    fn ownership(&self, entry: &LedgerEntry) -> Result<Ownership> {
        if entry.stage == Stage::Unlinked {
            return Ok(Ownership::Foreign);
        }
        let link = self.host.link(Some(entry.namespace_id), entry.index)?;
        Ok(link.map_or(Ownership::Foreign, |link| entry.ownership_of(&link)))
    }

    fn is_in_use(&self, entry: &LedgerEntry, ownership: Ownership) -> bool {
        let is_unpinned = || entry.pinned_at.as_ref().is_some_and(|pin| !self.pins(pin, entry));
        entry.stage == Stage::Attached && ownership != Ownership::Foreign && !is_unpinned()
    }

    /// Whether the file `pin` still stands for the entry's namespace, as far as can be told. An engine
    /// can delete it, and use its name for another namespace.
    fn pins(&self, pin: &Path, entry: &LedgerEntry) -> bool {
        let id = File::options().read(true).custom_flags(O_NONBLOCK).open(pin);
        match id.and_then(|namespace| self.host.namespace_id(&namespace)) {
            Ok(id) => id == entry.namespace_id,
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }
}
