//! The cache of what NVML said. Asking it takes from milliseconds to many seconds, and needs a
//! dynamic program, so `gpushimctl` is run for that, once, when the cache no longer fits the node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use gpushim_cdi::files::{self, Access};
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};

use super::{Discovery, Nodes, PROC, is_gpu_name, node_name};
use crate::node::{attribute, can_read, names_in};
use crate::{state, subprocess};

/// The `gpushimctl` command that prints a `Discovery` for the driver root after it.
pub const QUERY_COMMAND: &str = "query-driver";

/// Raised whenever discovery learns something new, so that an upgrade discovers again.
const FORMAT: u32 = 1;
const SHARED_NAME: &str = "inventory.json";
/// NVML can take tens of seconds to wake eight GPUs that are not in persistence mode.
const PATIENCE: Duration = Duration::from_secs(60);
/// A GPU that the caller's cgroup does not deny can be missing from a discovery for a passing reason.
const PARTIAL_LIFETIME: Duration = Duration::from_secs(60);

/// What can be read cheaply, and changes when a discovery goes stale.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Stamp {
    format: u32,
    driver_root: PathBuf,
    kernel_driver: String,
    /// Changes when the module is loaded again, which can renumber the minors.
    module_inode: Option<u64>,
    slots: Vec<PciAddress>,
    /// The folder of each MIG compute instance, and its inode, which a namesake does not inherit.
    mig_instances: Vec<(PathBuf, u64)>,
}

#[derive(Deserialize, Serialize)]
struct Entry {
    stamp: Stamp,
    watched_times: Vec<Option<SystemTime>>,
    expires: Option<SystemTime>,
    discovery: Discovery,
}

/// The discovery and every GPU that the kernel lists, or `None` if no driver is loaded.
pub fn load(config: &Config) -> Result<Option<(Discovery, Vec<PciAddress>)>> {
    let Some(stamp) = Stamp::read(config) else { return Ok(None) };
    let shared = || read_fresh(&Path::new(state::NODE_DIR).join(SHARED_NAME), &stamp, config);
    if let Some(discovery) = shared() {
        return Ok(Some((discovery, stamp.slots)));
    }
    let dir = state::dir()?;
    let cached = || shared().or_else(|| read_fresh(&private_path(&dir, config), &stamp, config));
    let discovery = match cached() {
        Some(discovery) => discovery,
        None => {
            let _lock = lock(&dir)?;
            cached().map_or_else(|| discover(&dir, &stamp, config), Ok)?
        }
    };
    Ok(Some((discovery, stamp.slots)))
}

/// Discovers again, fresh cache or not.
pub fn refresh(config: &Config) -> Result<()> {
    let Some(stamp) = Stamp::read(config) else { return Ok(()) };
    let dir = state::dir()?;
    let _lock = lock(&dir)?;
    discover(&dir, &stamp, config).map(drop)
}

impl Stamp {
    fn read(config: &Config) -> Option<Self> {
        let kernel_driver = attribute(format!("{PROC}/version"))?;
        let listed = names_in(format!("{PROC}/gpus"));
        let mut slots: Vec<_> = listed.iter().filter_map(|name| name.parse().ok()).collect();
        slots.sort();
        Some(Self {
            format: FORMAT,
            driver_root: config.driver_root.clone(),
            kernel_driver,
            module_inode: fs::metadata("/sys/module/nvidia").ok().map(|module| module.ino()),
            slots,
            mig_instances: mig_instances(),
        })
    }
}

fn mig_instances() -> Vec<(PathBuf, u64)> {
    let within = |dir: PathBuf, prefix: &'static str| {
        let names = names_in(&dir).into_iter().filter(move |name| name.starts_with(prefix));
        names.map(move |name| dir.join(name))
    };
    within(Path::new(PROC).join("capabilities"), "gpu")
        .map(|gpu| gpu.join("mig"))
        // Most GPUs have no instances, and a folder with two links has no folders in it.
        .filter(|dir| dir.metadata().is_ok_and(|found| found.nlink() != 2))
        .flat_map(|dir| within(dir, "gi"))
        .flat_map(|instance| within(instance, "ci"))
        .filter_map(|dir| dir.metadata().ok().map(|found| (dir, found.ino())))
        .collect()
}

fn read_fresh(path: &Path, stamp: &Stamp, config: &Config) -> Option<Discovery> {
    let entry: Entry = serde_json::from_slice(&files::read(path, 16 << 20).ok()?).ok()?;
    let dev = Nodes::new(config).dir;
    let fresh = entry.stamp == *stamp
        && entry.expires.is_none_or(|expires| SystemTime::now() < expires)
        && entry.watched_times == watched_times(&entry.discovery)
        && entry.discovery.gpus.iter().all(|gpu| dev.join(node_name(gpu)).exists());
    fresh.then_some(entry.discovery)
}

fn watched_times(discovery: &Discovery) -> Vec<Option<SystemTime>> {
    let modified = |dir: &PathBuf| dir.metadata().and_then(|dir| dir.modified()).ok();
    discovery.watched.iter().map(modified).collect()
}

/// NVML shows a confined caller only the GPUs that it can open, so that set names its cache.
fn private_path(dir: &Path, config: &Config) -> PathBuf {
    let dev = Nodes::new(config).dir;
    let caps =
        names_in(dev.join("nvidia-caps")).into_iter().map(|cap| format!("nvidia-caps/{cap}"));
    let mut visible: Vec<_> = names_in(&dev).into_iter().chain(caps).collect();
    visible.retain(|name| name.starts_with("nvidia") && can_read(&dev.join(name)));
    dir.join(format!("inventory-{}.json", state::name_for(visible.join(",").as_bytes())))
}

fn lock(dir: &Path) -> Result<fs::File> {
    state::create_dir(dir, 0o755)?;
    state::lock(&dir.join("inventory.lock"), PATIENCE + Duration::from_secs(5))
}

fn discover(dir: &Path, stamp: &Stamp, config: &Config) -> Result<Discovery> {
    let discovery = query(config).context("cannot discover the GPUs")?;
    let cards = discovery.gpus.chunk_by(|a, b| a.pci == b.pci).map(|card| &card[0].pci);
    let dev = Nodes::new(config).dir;
    let denied =
        |name: &&String| is_gpu_name(name) && dev.join(name).exists() && !can_read(&dev.join(name));
    let confined = names_in(&dev).iter().filter(denied).count();
    let explained = confined > 0 && cards.clone().count() + confined == stamp.slots.len();
    let mig_devices = discovery.gpus.iter().filter(|gpu| gpu.mig.is_some());
    let complete = cards.eq(&stamp.slots) && mig_devices.count() == stamp.mig_instances.len();
    let entry = Entry {
        stamp: stamp.clone(),
        watched_times: watched_times(&discovery),
        expires: (!complete && !explained).then(|| SystemTime::now() + PARTIAL_LIFETIME),
        discovery,
    };
    files::sweep_at(dir);
    let shared = complete && dir == Path::new(state::NODE_DIR);
    let path = if shared { dir.join(SHARED_NAME) } else { private_path(dir, config) };
    files::replace(&path, &serde_json::to_vec(&entry)?, Access::PUBLIC)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(entry.discovery)
}

fn query(config: &Config) -> Result<Discovery> {
    let mut command = Command::new(subprocess::own_path()?.with_file_name("gpushimctl"));
    command.arg(QUERY_COMMAND).arg(&config.driver_root).env_clear().current_dir("/");
    let output = subprocess::run(&mut command, &[], PATIENCE)?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        match stderr.lines().rev().find_map(|line| line.strip_prefix("gpushimctl: ")) {
            Some(cause) => bail!("{cause}"),
            None => bail!("gpushimctl ended with {}; check `nvidia-smi`", output.status),
        }
    }
    serde_json::from_slice(&output.stdout).context("gpushimctl is from another release; reinstall")
}
