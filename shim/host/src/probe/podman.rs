//! Reading what Podman does not tell its runtime: its own process, and the annotations of the image.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_core::caller::Caller;
use gpushim_core::container::podman::{image_of, image_stores, manifest_annotations};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt};

use crate::log::PassOver;
use crate::system::files;

const MAX_BYTES: u64 = 64 << 20;

/// The PID of the Podman that has started `conmon`. conmon detaches from it, but keeps a socket that
/// Podman made, on which it reports the result of `create`.
pub fn behind_conmon(conmon: u32, caller: &Caller) -> Result<u32> {
    let number: RawFd = caller.env.get("_OCI_SYNCPIPE").context("conmon has no socket")?.parse()?;
    let owned = |result: libc::c_long| {
        // SAFETY: both calls below return a new descriptor, which nothing else owns.
        Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
    };
    // SAFETY: the call takes only numbers.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, conmon, 0) })?;
    // SAFETY: the call takes only numbers.
    let socket =
        owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) })?;
    Ok(getsockopt(&socket, sockopt::PeerCredentials)?.pid().try_into()?)
}

/// Podman's bundle is `STORE/DRIVER-containers/ID/userdata`. Any other bundle has no image.
pub fn image_annotations(bundle: &Path) -> Result<BTreeMap<String, String>> {
    let Some((store, driver, id)) = split(bundle) else { return Ok(BTreeMap::new()) };
    read(store, driver, id).context(
        "this Podman copies an image's annotations into the bundle, and gpushim cannot tell them from \
         yours; use Podman 4.7 or later",
    )
}

fn split(bundle: &Path) -> Option<(&Path, &str, &str)> {
    let container = bundle.parent().filter(|_| bundle.ends_with("userdata"))?;
    let containers = container.parent()?;
    let driver = containers.file_name()?.to_str()?.strip_suffix("-containers")?;
    Some((containers.parent()?, driver, container.file_name()?.to_str()?))
}

fn read(store: &Path, driver: &str, id: &str) -> Result<BTreeMap<String, String>> {
    let read = |path: PathBuf| files::read(&path, MAX_BYTES).pass_over(path.display());
    let containers = store.join(format!("{driver}-containers"));
    let listed_in = |name| image_of(&read(containers.join(name))?, id).pass_over(name)?;
    let image = ["containers.json", "volatile-containers.json"].into_iter().find_map(listed_in);
    let image = image.with_context(|| format!("{} does not list {id}", containers.display()))?;
    if image.is_empty() {
        return Ok(BTreeMap::new());
    }
    let in_store = |store: &Path| read(store.join(format!("{driver}-images/{image}/manifest")));
    let manifest = in_store(store).or_else(|| other_stores().iter().find_map(|dir| in_store(dir)));
    manifest_annotations(&manifest.with_context(|| format!("the image {image} has no manifest"))?)
}

/// The runtime's parent is conmon, whose arguments have Podman's storage settings.
fn other_stores() -> Vec<PathBuf> {
    let path = format!("/proc/{}/cmdline", parent_id());
    let bytes = fs::read(&path).pass_over(&path).unwrap_or_default();
    image_stores(&String::from_utf8_lossy(&bytes).split('\0').collect::<Vec<_>>())
}
