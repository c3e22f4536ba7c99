//! What this process is allowed to do on the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use anyhow::Result;
use caps::{CapSet, Capability};
use gpushim_core::facts::UNLIMITED_MEMLOCK;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{Uid, geteuid};

use super::files::attribute;
use crate::log::PassOver;

/// Whether this process has `capability` over the host, and not only inside a user namespace.
pub fn has_capability(capability: Capability) -> bool {
    let has =
        caps::has_cap(None, CapSet::Effective, capability).pass_over("cannot read capabilities");
    has == Some(true) && !in_user_namespace()
}

pub fn in_user_namespace() -> bool {
    // The kernel always gives the initial user namespace this inode.
    const INITIAL: u64 = 0xEFFF_FFFD;
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() != INITIAL)
    });
    *ANSWER
}

/// This process's user ID outside its user namespace. It tells apart the users of rootless engines,
/// who are all root inside.
pub fn outer_uid() -> Uid {
    let uid = geteuid();
    if !in_user_namespace() {
        return uid;
    }
    let map = attribute("/proc/self/uid_map").unwrap_or_default();
    let mapped = map.lines().find_map(|line| {
        let mut ids = line.split_whitespace().map_while(|id| id.parse().ok()).map(Uid::from_raw);
        if ids.next()? == uid { ids.next() } else { None }
    });
    mapped.unwrap_or(uid)
}

/// The highest memlock limit that this process can give a container.
pub fn memlock_ceiling() -> Result<u64> {
    if has_capability(Capability::CAP_SYS_RESOURCE) {
        return Ok(UNLIMITED_MEMLOCK);
    }
    let (_soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    Ok(hard)
}
