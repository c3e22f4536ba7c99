//! What one running container has: GPUs, peers, RDMA devices, interfaces and limits.

use std::collections::BTreeMap;

use anyhow::Result;
use gpushim_cdi::bundle::Env;
use gpushim_config::words;
use gpushim_core::facts::gpu::Gpu;
use gpushim_core::facts::numbering::{Numbering, in_library_order};
use gpushim_core::facts::rdma::Fabric;
use gpushim_core::vendor::{Vendor, hides_every_gpu};
use gpushim_core::wire::decision::{Decision, WARNINGS_VARIABLE, split_warnings};
use serde::Serialize;

use super::access;
use super::process::Process;

/// The variables whose names start with one of these are shown.
const SHOWN_VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NCCL_", "UCX_"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub name: String,
    pub pid: u32,
    /// The container's own GPUs, by the indices that `gpushimctl list` shows.
    pub gpus: Vec<String>,
    /// The GPUs that the container can open, but that are hidden from CUDA or ROCm.
    pub peers: Vec<String>,
    pub rdma: Vec<String>,
    pub interfaces: Vec<String>,
    pub memlock: String,
    pub shm_bytes: Option<u64>,
    pub env: BTreeMap<String, String>,
    /// The reasons for gpushim's edits. For a container with no saved state, such as one under Pyxis,
    /// there are only the warnings in its environment.
    pub decisions: Vec<Decision>,
    #[serde(skip)]
    pub process: Process,
}

impl Summary {
    pub fn read(
        name: &str,
        process: Process,
        vendor: Vendor,
        gpus: &[Gpu],
        fabric: &Fabric,
    ) -> Result<Self> {
        let gpu_nodes = gpus.iter().flat_map(Gpu::compute_nodes);
        let rdma_nodes = fabric.devices.iter().filter_map(|device| device.node.as_ref());
        let nodes = access::openable(&process, gpu_nodes.chain(rdma_nodes))?;
        let env = process.environment()?;

        let openable =
            in_library_order(gpus, |gpu| gpus[*gpu].compute_nodes().all(|n| nodes.contains(&n)));
        let visible = visible_gpus(env.get(vendor.table().visibility_variable), &openable, gpus)?;
        let (mut own, mut peers) = (Vec::new(), Vec::new());
        for (gpu, index) in Numbering::of_host(gpus).labels() {
            if visible.contains(&gpu) {
                own.push(index);
            } else if openable.contains(&gpu) {
                peers.push(index);
            }
        }
        let rdma = fabric
            .devices
            .iter()
            .filter(|device| device.node.as_ref().is_some_and(|node| nodes.contains(&node)));
        Ok(Self {
            name: name.into(),
            pid: process.pid,
            gpus: own,
            peers,
            rdma: rdma.map(|device| device.name.clone()).collect(),
            interfaces: process.interface_bytes().into_keys().collect(),
            memlock: process.memlock().unwrap_or_default(),
            shm_bytes: process.shm().map(|shm| shm.bytes),
            env: shown_variables(&env),
            decisions: match &process.state {
                Some(state) => state.decisions.clone(),
                None => split_warnings(env.get(WARNINGS_VARIABLE).unwrap_or_default()),
            },
            process,
        })
    }
}

/// The `openable` GPUs that are selected by `list`, the value of `CUDA_VISIBLE_DEVICES` or
/// `ROCR_VISIBLE_DEVICES`.
fn visible_gpus(list: Option<&str>, openable: &[usize], gpus: &[Gpu]) -> Result<Vec<usize>> {
    let Some(list) = list else { return Ok(openable.to_vec()) };
    if hides_every_gpu(list) {
        return Ok(Vec::new());
    }
    let numbering = Numbering::of(openable.to_vec(), gpus);
    let mut visible = Vec::new();
    for word in words::split(list)? {
        // CUDA stops reading the list at the first entry that matches no GPU.
        let Ok(selector) = word.parse() else { break };
        match numbering.find(&selector) {
            Ok(found) if !found.is_empty() => visible.extend(found),
            _ => break,
        }
    }
    Ok(visible)
}

fn shown_variables(env: &Env) -> BTreeMap<String, String> {
    env.0
        .iter()
        .filter(|entry| SHOWN_VARIABLES.iter().any(|prefix| entry.starts_with(prefix)))
        .filter_map(|entry| entry.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}
