//! The conditions that containers must meet before NCCL uses NVLink between them.

use gpushim_core::facts::gpu::Gpu;
use gpushim_core::facts::numbering::Numbering;
use gpushim_core::wire::inventory::GpuInfo;
use serde::Serialize;

use super::summary::Summary;

#[derive(Serialize)]
pub struct Condition {
    pub name: &'static str,
    holds: bool,
    /// How to meet the condition, if it does not hold.
    pub fix: Option<String>,
}

impl Condition {
    fn new(name: &'static str, holds: bool, options: &str) -> Self {
        let fix = if holds { None } else { Some(format!("start each with {options}")) };
        Self { name, holds, fix }
    }
}

pub fn conditions(containers: &[Summary], gpus: &[Gpu]) -> Vec<Condition> {
    vec![
        Condition::new(
            "peer nodes",
            containers.iter().all(|container| opens_every_gpu(container, containers)),
            "--annotation gpushim/peers=nvlink (or all), as well as gpushim/gpus",
        ),
        Condition::new(
            "host name",
            all_share(containers, nccl_host_id),
            "--uts host, or the same --env NCCL_HOSTID=NAME",
        ),
        Condition::new(
            "/dev/shm",
            all_share(containers, |container| Some(container.process.shm()?.identity)),
            "--ipc host",
        ),
        Condition::new(
            "network namespace",
            all_share(containers, |container| container.process.namespace("net")),
            "--network host, or --network container:NAME",
        ),
        Condition::new(
            "linked GPUs",
            containers.iter().all(|container| is_linked_to_another(container, containers, gpus)),
            "GPUs that `gpushimctl topo` shows as linked",
        ),
    ]
}

/// Whether `property` is known for every container, and the same for all of them.
fn all_share<T: PartialEq>(containers: &[Summary], property: fn(&Summary) -> Option<T>) -> bool {
    let values: Vec<_> = containers.iter().map(property).collect();
    values.iter().all(|value| value.is_some() && *value == values[0])
}

/// NCCL takes two processes to be on one host if this value is the same for both.
fn nccl_host_id(container: &Summary) -> Option<String> {
    container.env.get("NCCL_HOSTID").cloned().or_else(|| container.process.host_name())
}

/// Whether `container` has an own GPU, and can open the own GPUs of `all` the containers.
fn opens_every_gpu(container: &Summary, all: &[Summary]) -> bool {
    let can_open = |gpu| container.gpus.contains(gpu) || container.peers.contains(gpu);
    !container.gpus.is_empty() && all.iter().flat_map(|other| &other.gpus).all(can_open)
}

fn is_linked_to_another(container: &Summary, all: &[Summary], gpus: &[Gpu]) -> bool {
    let own = own_gpus(container, gpus);
    all.iter()
        .filter(|other| other.pid != container.pid)
        .flat_map(|other| own_gpus(other, gpus))
        .any(|other_gpu| own.iter().any(|gpu| gpu.is_linked_to(other_gpu)))
}

fn own_gpus<'a>(container: &Summary, gpus: &'a [Gpu]) -> Vec<&'a GpuInfo> {
    Numbering::of_host(gpus)
        .labels()
        .filter(|(_, index)| container.gpus.contains(index))
        .map(|(gpu, _)| &gpus[gpu].info)
        .collect()
}
