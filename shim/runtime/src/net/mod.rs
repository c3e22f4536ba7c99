//! Child links of the host's interfaces.

pub mod ipam;
mod ledger;
mod netlink;
mod pool;

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, setns};
use serde::{Deserialize, Serialize};

pub use self::ledger::Ledger;
pub use self::pool::Pool;

/// A link to make in a container's namespace.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Attachment {
    pub parent: String,
    pub name: String,
    pub pool: Pool,
    pub plugin: PathBuf,
}

/// Locally administered, then `g`.
const MAC_PREFIX: [u8; 2] = [0x02, 0x67];

/// A link's MAC address follows from its IP address. The kernel will not bring up two children with
/// one MAC, so an address cannot be live twice even while a dead namespace is being torn down; and
/// the neighbours' ARP entries stay right when a lease passes to the next container.
fn mac_of_address(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [MAC_PREFIX[0], MAC_PREFIX[1], a, b, c, d]
}

pub fn address_of_mac(mac: [u8; 6]) -> Option<Ipv4Addr> {
    <[u8; 4]>::try_from(mac.strip_prefix(&MAC_PREFIX)?).ok().map(Ipv4Addr::from)
}

/// Runs `work` in a network namespace, on a thread of its own so that ours never changes.
pub fn within<T: Send>(namespace: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let entered = || {
        setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter the network namespace")?;
        work()
    };
    thread::scope(|scope| scope.spawn(entered).join()).map_err(|_| anyhow!("a thread panicked"))?
}
