//! Small questions to the kernel, about files and about this process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use caps::{CapSet, Capability};
use gpushim_cdi::listing;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

/// A sysfs or procfs attribute, without its line end.
pub fn attribute(path: impl AsRef<Path>) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The sorted names in a folder, or none if it is not there.
pub fn names_in(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = listing::list(dir.as_ref()).unwrap_or_default().into_iter();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.name.into_string().ok()).collect();
    names.sort();
    names
}

/// Whether we hold `capability` over the host, and not just inside a user namespace.
pub(crate) fn has_capability(capability: Capability) -> bool {
    caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false) && !in_user_namespace()
}

pub fn in_user_namespace() -> bool {
    const INITIAL: u64 = 0xEFFF_FFFD;
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        fs::metadata("/proc/self/ns/user").is_ok_and(|namespace| namespace.ino() != INITIAL)
    });
    *ANSWER
}

pub fn is_same_file(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(a.as_ref()).is_some_and(|a| Some(a) == identity(b.as_ref()))
}

/// `access` honours the device cgroup, and unlike `open` it cannot wake a GPU for seconds.
pub fn can_open(node: &Path) -> bool {
    access(node, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
}

/// A capability's node is only ever read.
pub fn can_read(node: &Path) -> bool {
    access(node, AccessFlags::R_OK).is_ok()
}

/// The highest memlock limit that the caller can give.
pub fn memlock_ceiling() -> Result<u64> {
    Ok(if has_capability(Capability::CAP_SYS_RESOURCE) {
        RLIM_INFINITY
    } else {
        getrlimit(Resource::RLIMIT_MEMLOCK)?.1
    })
}

/// Each program of this name in `dirs`. Engines start us in a bundle, so a relative one is skipped.
pub fn programs_in(
    dirs: impl IntoIterator<Item = PathBuf>,
    name: impl AsRef<Path>,
) -> impl Iterator<Item = PathBuf> {
    let paths = dirs.into_iter().filter(|dir| dir.is_absolute()).map(move |dir| dir.join(&name));
    paths
        .filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0))
}
