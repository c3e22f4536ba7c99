//! The links that we have attached on this node, and their leases.
//!
//! A link belongs to its network namespace, not to a container. An entry is written before its
//! lease is taken and removed after it is freed, so whatever a killed hook leaves can be reclaimed.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpushim_cdi::files::{self, Access};
use ipnet::Ipv4Net;
use nix::net::if_::if_nametoindex;
use serde::{Deserialize, Serialize};

use super::ipam::Lease;
use super::netlink::Netlink;
use super::{Attachment, mac_of_address, within};
use crate::node::names_in;
use crate::state;

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    format: u32,
    namespace_id: i32,
    /// The container that made the namespace, if one did.
    owner: Option<String>,
    lease: Lease,
    address: Option<Ipv4Net>,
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
    id: i32,
    owner: Option<&'a str>,
}

impl Ledger {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let dir = state_dir.join("net");
        state::create_dir(&dir.join("links"), 0o700)?;
        let lock = state::lock(&dir.join("lock"), Duration::from_secs(60))?;
        Ok(Self { dir, host: Netlink::open()?, _lock: lock })
    }

    /// Gives the namespace at `path` those of `attachments` that it lacks: all of them, or none.
    pub fn attach(
        &self,
        attachments: &[Attachment],
        path: &Path,
        owner: Option<&str>,
    ) -> Result<()> {
        // A lease that cannot be freed now is no reason to refuse another.
        let _ = self.release(None);
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let netlink = within(&file, || Ok(Netlink::open()?))?;
        let cookie = netlink.namespace_cookie().context("gpushim needs Linux 5.14 or later")?;
        let target = Target { path, id: self.host.namespace_id(&file)?, file, netlink, owner };

        let mut added = Vec::new();
        for attachment in attachments {
            let entry_path = self.dir.join(format!("links/{cookie}-{}", attachment.parent));
            if !entry_path.exists() {
                added.push(entry_path.clone());
            }
            if let Err(error) = self.attach_one(attachment, &target, cookie, &entry_path) {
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
        let results: Vec<_> =
            names_in(&links).iter().map(|name| self.settle(&links.join(name), ends)).collect();
        results.into_iter().collect()
    }

    fn attach_one(
        &self,
        attachment: &Attachment,
        target: &Target,
        cookie: u64,
        path: &Path,
    ) -> Result<()> {
        let address = match read(path).ok().and_then(|entry| entry.address) {
            Some(address) => address,
            None => {
                let lease =
                    Lease::new(attachment, format!("netns-{cookie}"), &self.dir.join("leases"));
                let owner = target.owner.map(String::from);
                let mut entry =
                    Entry { format: FORMAT, namespace_id: target.id, owner, lease, address: None };
                write(path, &entry)?;
                let address = entry.lease.take(target.path).with_context(|| {
                    format!(
                        "no address from {} (if it is full, use a larger subnet)",
                        attachment.pool.slice
                    )
                })?;
                entry.address = Some(address);
                write(path, &entry)?;
                self.add_link(attachment, address, &target.file)?;
                address
            }
        };
        let index = self.host.find_link(target.id, mac_of_address(address.addr()))?;
        Ok(target.netlink.set_address(index.context("its link has gone")?, address)?)
    }

    fn add_link(&self, attachment: &Attachment, address: Ipv4Net, namespace: &File) -> Result<()> {
        let parent = if_nametoindex(attachment.parent.as_str())?;
        let mac = mac_of_address(address.addr());
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            match self.host.add_macvlan(parent, &attachment.name, mac, namespace) {
                // The address's last holder is dead, and the kernel has yet to remove its link.
                Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(10));
                }
                added => {
                    return added.with_context(|| {
                        format!("cannot make the macvlan link {}", attachment.name)
                    });
                }
            }
        }
    }

    /// Removes an entry, with its link and lease, if `ends` says so or its link is gone.
    fn settle(&self, path: &Path, ends: impl Fn(&Entry) -> bool) -> Result<()> {
        let entry = read(path)?;
        let mac = entry.address.map(|address| mac_of_address(address.addr()));
        if let Some(index) =
            mac.map(|mac| self.host.find_link(entry.namespace_id, mac)).transpose()?.flatten()
        {
            if !ends(&entry) {
                return Ok(());
            }
            self.host.delete_link(entry.namespace_id, index)?;
        }
        entry.lease.free()?;
        Ok(fs::remove_file(path)?)
    }
}

fn read(path: &Path) -> Result<Entry> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn write(path: &Path, entry: &Entry) -> Result<()> {
    files::replace(path, &serde_json::to_vec(entry)?, Access::PRIVATE)
        .with_context(|| format!("cannot write {}", path.display()))
}
