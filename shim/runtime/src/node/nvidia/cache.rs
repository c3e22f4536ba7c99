//! The cache of what NVML said. Asking it takes from milliseconds to many seconds, and needs a
//! dynamic program, so `gpushimctl` is run for that, once, when the cache no longer fits the node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use gpushim_cdi::DeviceNode;
use gpushim_cdi::files::{self, Access};
use gpushim_config::{Config, PciAddress};
use serde::{Deserialize, Serialize};

use super::stamp::{Stamp, modified};
use super::{Discovery, Nodes, is_gpu_name, slots};
use crate::node::gpu::GpuFacts;
use crate::node::live_node;
use crate::sys::{can_read, names_in};
use crate::{state, subprocess};

/// The `gpushimctl` command that prints a `Discovery` for the driver root after it.
pub const QUERY_COMMAND: &str = "query-driver";

const SHARED_NAME: &str = "inventory.json";
/// NVML can take tens of seconds to wake eight GPUs that are not in persistence mode.
const PATIENCE: Duration = Duration::from_secs(60);
/// A GPU that the caller's cgroup does not deny can be missing from a discovery for a passing reason.
const PARTIAL_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
struct Entry {
    stamp: Stamp,
    watched_times: Vec<Option<SystemTime>>,
    expires: Option<SystemTime>,
    slots: Vec<PciAddress>,
    discovery: Discovery,
}

pub(super) struct Known {
    pub discovery: Discovery,
    pub slots: Vec<PciAddress>,
    /// The live node of each of the discovery's GPUs.
    pub gpu_nodes: Vec<DeviceNode>,
}

impl Entry {
    fn join_to_nodes(self, nodes: &Nodes) -> Result<Known> {
        let node = |gpu: &GpuFacts| live_node(&nodes.dir, &format!("nvidia{}", gpu.minor));
        let gpu_nodes = self.discovery.gpus.iter().map(node).collect::<Result<_>>()?;
        Ok(Known { discovery: self.discovery, slots: self.slots, gpu_nodes })
    }
}

/// `None` if no driver is loaded.
pub(super) fn load(config: &Config, nodes: &Nodes) -> Result<Option<Known>> {
    let Some(stamp) = Stamp::read(config) else { return Ok(None) };
    let shared =
        |stamp: &Stamp| read_fresh(&Path::new(state::NODE_DIR).join(SHARED_NAME), stamp, nodes);
    if let Some(known) = shared(&stamp) {
        return Ok(Some(known));
    }
    let dir = state::dir()?;
    let private = |stamp: &Stamp| read_fresh(&private_path(&dir, nodes), stamp, nodes);
    if let Some(known) = private(&stamp) {
        return Ok(Some(known));
    }
    let _lock = lock(&dir)?;
    // Another's discovery may have ended meanwhile, with a newer stamp.
    let cached = Stamp::read(config).and_then(|stamp| shared(&stamp).or_else(|| private(&stamp)));
    cached.map_or_else(|| discover(&dir, config, nodes)?.join_to_nodes(nodes), Ok).map(Some)
}

/// Discovers again, fresh cache or not.
pub fn refresh(config: &Config) -> Result<()> {
    if !super::is_loaded() {
        return Ok(());
    }
    let dir = state::dir()?;
    let _lock = lock(&dir)?;
    discover(&dir, config, &Nodes::new(config)).map(drop)
}

fn read_fresh(path: &Path, stamp: &Stamp, nodes: &Nodes) -> Option<Known> {
    let bytes = files::read(path, 16 << 20).ok()?;
    let entry: Entry = serde_json::from_str(str::from_utf8(&bytes).ok()?).ok()?;
    let fresh = entry.stamp == *stamp
        && entry.expires.is_none_or(|expires| SystemTime::now() < expires)
        && entry.watched_times == watched_times(&entry.discovery);
    // NVML makes a node that is missing.
    fresh.then(|| entry.join_to_nodes(nodes).ok())?
}

fn watched_times(discovery: &Discovery) -> Vec<Option<SystemTime>> {
    discovery.watched.iter().map(modified).collect()
}

/// NVML shows a confined caller only the GPUs that it can open, so that set names its cache.
fn private_path(dir: &Path, nodes: &Nodes) -> PathBuf {
    let dev = &nodes.dir;
    let caps =
        names_in(dev.join("nvidia-caps")).into_iter().map(|cap| format!("nvidia-caps/{cap}"));
    let mut visible: Vec<_> = names_in(dev).into_iter().chain(caps).collect();
    visible.retain(|name| name.starts_with("nvidia") && can_read(&dev.join(name)));
    dir.join(format!("inventory-{}.json", state::name_for(visible.join(",").as_bytes())))
}

fn lock(dir: &Path) -> Result<fs::File> {
    state::create_dir(dir, 0o755)?;
    state::lock(&dir.join("inventory.lock"), PATIENCE + Duration::from_secs(5))
}

fn discover(dir: &Path, config: &Config, nodes: &Nodes) -> Result<Entry> {
    nodes.offer_modeset();
    let stamp = Stamp::read(config).context("the driver has just been unloaded; load it again")?;
    let (discovery, slots) = (query(config).context("cannot discover the GPUs")?, slots());
    let cards = discovery.gpus.chunk_by(|a, b| a.pci == b.pci).map(|card| &card[0].pci);
    let denied = |name: &&String| is_gpu_name(name) && !can_read(&nodes.dir.join(name));
    let confined = names_in(&nodes.dir).iter().filter(denied).count();
    let explained = confined > 0 && cards.clone().count() + confined == slots.len();
    let mig_devices = discovery.gpus.iter().filter(|gpu| gpu.mig.is_some());
    let complete = cards.eq(&slots) && mig_devices.count() == stamp.mig_instances.len();
    let lasts = (complete || explained) && !discovery.unsettled && discovery.failure.is_none();
    let entry = Entry {
        stamp,
        watched_times: watched_times(&discovery),
        expires: (!lasts).then(|| SystemTime::now() + PARTIAL_LIFETIME),
        slots,
        discovery,
    };
    files::sweep_at(dir);
    if entry.discovery.failure.is_some() {
        // It would go on offering the failed GPU.
        let _ = fs::remove_file(dir.join(SHARED_NAME));
    }
    let shared = complete && dir == Path::new(state::NODE_DIR);
    let path = if shared { dir.join(SHARED_NAME) } else { private_path(dir, nodes) };
    files::replace(&path, &serde_json::to_vec(&entry)?, Access::PUBLIC)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(entry)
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
