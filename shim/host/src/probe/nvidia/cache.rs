//! The files in which discoveries are cached, and the choice among them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::DeviceNode;
use gpushim_core::request::Purpose;
use gpushim_core::wire::hash::stable_hash;
use gpushim_core::wire::inventory::{CachedDiscovery, Discovery, Fingerprint};

use crate::log::PassOver;
use crate::system::device_node::{self, can_read};
use crate::system::files::{self, modified, names_in};
use crate::system::replace::{Access, replace};
use crate::system::trust;
use crate::{driver_store, state};

const MAX_BYTES: u64 = 16 << 20;
/// In a user's state directory, this file's time says when root's cache was last overruled.
const OVERRULED: &str = "inventory.overruled";

/// A discovery, and the device node of each of its GPUs.
pub type Found = (CachedDiscovery, Vec<DeviceNode>);

/// What a cached discovery must satisfy.
pub struct Wanted<'a> {
    pub fingerprint: Fingerprint,
    pub dev_dir: &'a Path,
    pub purpose: Purpose,
    pub asked_at: SystemTime,
}

/// The cache of a complete discovery by root, which every user can read.
pub fn shared_path() -> PathBuf {
    Path::new(state::HOST_DIR).join("inventory.json")
}

/// NVML shows a confined caller only the GPUs that it can open. Such a caller's cache is therefore
/// named after the set of device nodes that it can open.
pub fn private_path(dir: &Path, dev: &Path) -> PathBuf {
    let caps =
        names_in(dev.join("nvidia-caps")).into_iter().map(|cap| format!("nvidia-caps/{cap}"));
    let mut visible: Vec<_> = names_in(dev).into_iter().chain(caps).collect();
    visible.retain(|name| name.starts_with("nvidia") && can_read(&dev.join(name)));
    dir.join(format!("inventory-{}.json", stable_hash(visible.join(",").as_bytes())))
}

/// Returns the fresh cache, if there is one, with its path.
pub fn find(wanted: &Wanted) -> Result<Option<(PathBuf, Found)>> {
    let read = |path: PathBuf| {
        let found = read_if_fresh(&path, wanted).pass_over(path.display())?;
        Some((path, found))
    };
    let dir = state::dir();
    let users_dir = dir.as_deref().ok().filter(|dir| *dir != Path::new(state::HOST_DIR));
    let overruled_at = users_dir.and_then(|dir| modified(dir.join(OVERRULED)));
    match read(shared_path()) {
        Some((path, found)) if overruled_at < Some(found.0.discovered_at) => {
            Ok(Some((path, found)))
        }
        _ => Ok(read(private_path(&dir?, wanted.dev_dir))),
    }
}

/// The caller's latest discovery, however old it is.
pub fn latest(dev_dir: &Path) -> Option<CachedDiscovery> {
    let private = state::dir().ok().map(|dir| private_path(&dir, dev_dir));
    let paths = private.into_iter().chain([shared_path()]);
    let caches = paths.filter_map(|path| read(&path).pass_over(path.display()));
    caches.max_by_key(|cached| cached.discovered_at)
}

fn read_if_fresh(path: &Path, wanted: &Wanted) -> Result<Found> {
    let cached = read(path)?;
    ensure!(cached.fingerprint == wanted.fingerprint, "the driver or its GPUs have changed");
    ensure!(cached.is_fresh(wanted.purpose, wanted.asked_at, SystemTime::now()), "it has expired");
    ensure!(
        cached.watched_times == watched_times(&cached.discovery),
        "the driver's files have changed"
    );
    // If a GPU's device node is missing, a new discovery makes NVML create it.
    with_gpu_nodes(cached, wanted.dev_dir)
}

pub fn with_gpu_nodes(cached: CachedDiscovery, dev: &Path) -> Result<Found> {
    let gpus = cached.discovery.gpus.iter();
    let nodes = gpus.map(|gpu| device_node::read(dev, &format!("nvidia{}", gpu.minor)));
    let nodes = nodes.collect::<Result<_>>()?;
    Ok((cached, nodes))
}

pub fn watched_times(discovery: &Discovery) -> Vec<Option<SystemTime>> {
    let stored = driver_store::watched(&discovery.version);
    discovery.watched.iter().chain(&stored).map(modified).collect()
}

pub fn read(path: &Path) -> Result<CachedDiscovery> {
    trust::check(path)?;
    Ok(serde_json::from_slice(&files::read(path, MAX_BYTES)?)?)
}

pub fn write(path: &Path, cached: &CachedDiscovery) -> Result<()> {
    replace(path, &serde_json::to_vec(cached)?, Access::PUBLIC)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Stops the use of each cache in `dir` that knows of no failure, and so may offer a failed GPU. The
/// files stay, because they say which GPUs the host has had.
pub fn withdraw_all(dir: &Path) {
    let is_cache = |name: &String| name.starts_with("inventory") && name.ends_with(".json");
    for path in names_in(dir).into_iter().filter(is_cache).map(|name| dir.join(name)) {
        let Some(mut cached) = read(&path).pass_over(path.display()) else { continue };
        if cached.discovery.failure.is_none() && !cached.is_withdrawn {
            cached.is_withdrawn = true;
            if write(&path, &cached).pass_over("cannot withdraw a cache").is_none() {
                files::discard(&path);
            }
        }
    }
}

/// A user cannot replace root's cache. This makes the user whose state is in `dir` ignore it until
/// root discovers again.
pub fn overrule_shared(dir: &Path) -> Result<()> {
    if dir == Path::new(state::HOST_DIR) {
        return Ok(());
    }
    let path = dir.join(OVERRULED);
    fs::write(&path, "").with_context(|| format!("cannot write {}", path.display()))
}
