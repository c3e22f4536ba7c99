//! Discovery through NVML, and its cache.
//!
//! Asking NVML can take many seconds, and a static program cannot load it. So `gpushimctl` is run to
//! ask it, and only when the cached answer no longer fits the host.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::DeviceNode;
use gpushim_config::{Config, PciAddress};
use gpushim_core::wire::driver::is_in_driver_dir;
use gpushim_core::wire::hash::stable_hash;
use gpushim_core::wire::inventory::{CachedDiscovery, Discovery, Fingerprint, QUERY_COMMAND};
use tracing::{Level, debug};

use super::device_nodes::{dev_dir, gpu_names};
use super::{driver_root, fingerprint, procfs};
use crate::log::{self, PassOver};
use crate::system::device_node::{self, can_read};
use crate::system::files::{self, create_dir, modified, names_in};
use crate::system::replace::{Access, replace, sweep};
use crate::system::{lock, programs, subprocess, trust};
use crate::{driver_store, state};

/// The cache of a complete discovery by root, which every user can read.
const SHARED_NAME: &str = "inventory.json";
const MAX_CACHE_BYTES: u64 = 16 << 20;
/// How long a discovery is cached if it may soon be out of date: a GPU has failed, is in MIG mode
/// with no instances, or is missing for no known reason.
const PARTIAL_LIFETIME: Duration = Duration::from_secs(60);
/// How long starts do without the stored driver after it could not be written, as on a full disk.
const STORE_RETRY: Duration = Duration::from_secs(600);

/// A discovery, and the device node of each of its GPUs.
type Found = (CachedDiscovery, Vec<DeviceNode>);

/// Returns `None` if the driver is not loaded.
pub(super) fn load(config: &Config) -> Result<Option<Found>> {
    let Some(current) = fingerprint::read(config) else { return Ok(None) };
    let dev = dev_dir(config);
    if let Some((_, found)) = find_cached(&current, &dev)? {
        return Ok(Some(found));
    }
    let dir = state::dir()?;
    let _lock = lock(&dir, config)?;
    // Another process may have finished a discovery while this one waited for the lock.
    if let Some(current) = fingerprint::read(config)
        && let Some((_, found)) = find_cached(&current, &dev)?
    {
        return Ok(Some(found));
    }
    with_gpu_nodes(discover(&dir, config)?, &dev).map(Some)
}

/// Discovers again, even if the cache is fresh.
pub fn refresh(config: &Config) -> Result<()> {
    if procfs::is_loaded() {
        let dir = state::dir()?;
        let _lock = lock(&dir, config)?;
        discover(&dir, config)?;
    }
    Ok(())
}

/// Only the host's root user keeps a copy of the driver.
pub(super) fn should_store(store_after: Option<SystemTime>) -> bool {
    store_after.is_some_and(|time| time <= SystemTime::now())
        && state::dir().is_ok_and(|dir| dir == Path::new(state::HOST_DIR))
}

/// Brings the stored driver up to date with the cached discovery, and notes that in the cache.
pub fn store_driver(config: &Config) -> Result<()> {
    let _lock = lock(state::HOST_DIR.as_ref(), config)?;
    let current = fingerprint::read(config).context("the driver has just been unloaded")?;
    let found = find_cached(&current, &dev_dir(config))?;
    // Another process may have stored it while this one waited for the lock.
    let Some((path, (mut cached, _))) =
        found.filter(|(_, (cached, _))| should_store(cached.store_after))
    else {
        return Ok(());
    };
    let Discovery { version, files, .. } = &cached.discovery;
    driver_store::remove_unused(Some(version));
    let outcome = driver_store::update(version, files);
    cached.stored = driver_store::open(version).pass_over("the stored driver");
    cached.store_after = outcome.is_err().then(|| SystemTime::now() + STORE_RETRY);
    // The times of the host's directories stay, so that a change made meanwhile is still noticed.
    cached.watched_times.truncate(cached.discovery.watched.len());
    cached.watched_times.extend(driver_store::watched(version).map(modified));
    write_cache(&path, &cached)?;
    outcome
}

/// Returns the fresh cache, if there is one, with its path.
fn find_cached(current: &Fingerprint, dev: &Path) -> Result<Option<(PathBuf, Found)>> {
    let read = |path: PathBuf| {
        let found = read_if_fresh(&path, current, dev).pass_over(path.display())?;
        Some((path, found))
    };
    match read(Path::new(state::HOST_DIR).join(SHARED_NAME)) {
        Some(found) => Ok(Some(found)),
        None => Ok(read(private_path(&state::dir()?, dev))),
    }
}

fn read_if_fresh(path: &Path, current: &Fingerprint, dev: &Path) -> Result<Found> {
    trust::check(path)?;
    let cached: CachedDiscovery = serde_json::from_slice(&files::read(path, MAX_CACHE_BYTES)?)?;
    ensure!(cached.fingerprint == *current, "the driver or its GPUs have changed");
    ensure!(cached.expires.is_none_or(|expires| SystemTime::now() < expires), "it has expired");
    ensure!(
        cached.watched_times == watched_times(&cached.discovery),
        "the driver's files have changed"
    );
    // If a GPU's device node is missing, a new discovery makes NVML create it.
    with_gpu_nodes(cached, dev)
}

fn with_gpu_nodes(cached: CachedDiscovery, dev: &Path) -> Result<Found> {
    let gpus = cached.discovery.gpus.iter();
    let nodes = gpus.map(|gpu| device_node::read(dev, &format!("nvidia{}", gpu.minor)));
    let nodes = nodes.collect::<Result<_>>()?;
    Ok((cached, nodes))
}

fn watched_times(discovery: &Discovery) -> Vec<Option<SystemTime>> {
    let stored = driver_store::watched(&discovery.version);
    discovery.watched.iter().chain(&stored).map(modified).collect()
}

/// NVML shows a confined caller only the GPUs that it can open. Such a caller's cache is therefore
/// named after the set of device nodes that it can open.
fn private_path(dir: &Path, dev: &Path) -> PathBuf {
    let caps =
        names_in(dev.join("nvidia-caps")).into_iter().map(|cap| format!("nvidia-caps/{cap}"));
    let mut visible: Vec<_> = names_in(dev).into_iter().chain(caps).collect();
    visible.retain(|name| name.starts_with("nvidia") && can_read(&dev.join(name)));
    dir.join(format!("inventory-{}.json", stable_hash(visible.join(",").as_bytes())))
}

fn lock(dir: &Path, config: &Config) -> Result<File> {
    create_dir(dir, 0o755)?;
    lock::lock(&dir.join("inventory.lock"), Duration::from_secs(config.discovery_timeout + 5))
}

fn discover(dir: &Path, config: &Config) -> Result<CachedDiscovery> {
    let discovered_at = SystemTime::now();
    let fingerprint =
        fingerprint::read(config).context("the driver has just been unloaded; load it again")?;
    let discovery = query(config).context("cannot discover the GPUs")?;
    let (cards, dev) = (procfs::cards(), dev_dir(config));

    let mut found: Vec<PciAddress> = discovery.gpus.iter().map(|gpu| gpu.pci).collect();
    found.dedup();
    let mig_devices = discovery.gpus.iter().filter(|gpu| gpu.mig.is_some()).count();
    let is_complete = found == cards && mig_devices == fingerprint.mig_instances.len();
    let denied = gpu_names(&dev).iter().filter(|name| !can_read(&dev.join(name))).count();
    let rest_is_denied = denied > 0 && found.len() + denied == cards.len();
    let is_stable =
        (is_complete || rest_is_denied) && !discovery.unsettled && discovery.failure.is_none();

    sweep(dir);
    if discovery.failure.is_some() {
        // The shared cache would go on offering the failed GPU.
        files::discard(&dir.join(SHARED_NAME));
    }
    let stored = driver_store::open(&discovery.version).pass_over("the stored driver");
    ensure!(
        stored.is_some() || !discovery.is_uninstalled,
        "the stored driver has just been removed"
    );
    // Inside a container, the driver is a mount of its host's stored copy already.
    let is_nested = discovery.files.libraries().any(|(dir, _)| is_in_driver_dir(dir));
    let cached = CachedDiscovery {
        stored,
        store_after: (!is_nested).then_some(SystemTime::UNIX_EPOCH),
        fingerprint,
        watched_times: watched_times(&discovery),
        discovered_at,
        expires: (!is_stable).then(|| SystemTime::now() + PARTIAL_LIFETIME),
        cards,
        discovery,
    };
    let is_shared = is_complete && dir == Path::new(state::HOST_DIR);
    let path = if is_shared { dir.join(SHARED_NAME) } else { private_path(dir, &dev) };
    write_cache(&path, &cached)?;
    Ok(cached)
}

fn write_cache(path: &Path, cached: &CachedDiscovery) -> Result<()> {
    replace(path, &serde_json::to_vec(cached)?, Access::PUBLIC)
        .with_context(|| format!("cannot write {}", path.display()))
}

fn query(config: &Config) -> Result<Discovery> {
    let mut command = Command::new(programs::sibling_program("gpushimctl")?);
    command.arg(QUERY_COMMAND).arg(driver_root::of(config)).env_clear().current_dir("/");
    if tracing::enabled!(Level::DEBUG) {
        command.env(log::VARIABLE, "debug");
    }
    let output = subprocess::run(&mut command, &[], Duration::from_secs(config.discovery_timeout))?;

    let stderr = String::from_utf8_lossy(&output.stderr);
    let mut cause = None;
    for message in stderr.lines().filter_map(|line| line.strip_prefix("gpushimctl: ")) {
        match message.strip_prefix(log::DEBUG_PREFIX) {
            Some(message) => debug!("discovery: {message}"),
            None => cause = Some(message),
        }
    }
    match cause {
        _ if output.status.success() => {}
        Some(cause) => bail!("{cause}"),
        None => bail!("gpushimctl ended with {}; check `nvidia-smi`", output.status),
    }
    serde_json::from_slice(&output.stdout).context("gpushimctl is from another release; reinstall")
}
