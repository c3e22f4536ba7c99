//! Peers: GPUs that the container may reach over CUDA IPC, but does not compute on.

use anyhow::{Result, ensure};
use gpushim_config::Peers;

use super::draft::Draft;
use super::gpus::describe;
use crate::facts::gpu::{GpuSet, Inventory};
use crate::facts::numbering::labels;
use crate::policy::{Allocation, AllocationSource};
use crate::request::Asked;
use crate::scheduler::Job;

pub fn add(
    draft: &mut Draft,
    inventory: &Inventory,
    allocation: &Allocation,
    own: &GpuSet,
) -> Result<GpuSet> {
    let mut peers = GpuSet::new();
    let Some(asked) = requested(draft) else { return Ok(peers) };
    if own.is_empty() {
        refuse_without_gpu(draft)?;
        return Ok(peers);
    }
    let all = &inventory.gpus;
    let whole_gpus = inventory.matching(|gpu| gpu.info.mig.is_none());
    if own.is_disjoint(&whole_gpus) {
        draft.warn("no peers", format!("{asked}: a MIG device cannot reach another GPU's memory"));
        return Ok(peers);
    }

    let labels = labels(all);
    for &index in allocation.reach.difference(own).filter(|gpu| whole_gpus.contains(gpu)) {
        let gpu = &all[index];
        let reason = match own.iter().find(|own| all[**own].info.is_linked_to(&gpu.info)) {
            Some(own) => format!("{asked}: {} to GPU {}", inventory.link_name(gpu), labels[*own]),
            None if asked.value == Peers::All => asked.to_string(),
            None => continue,
        };
        draft.give([&gpu.node]);
        draft.plan.peers.push(gpu.info.uuid.clone());
        draft.note(format!("peer {}", describe(gpu, &labels[index])), reason);
        peers.insert(index);
    }

    let job = draft.start.job.as_ref();
    if let Some(job) = job.filter(|job| cgroup_hides_peers(job, inventory, &peers)) {
        let (open, advice) = (all.len(), job.scheduler.task_sharing_advice);
        draft.warn(
            "peers are out of reach",
            format!(
                "{asked}: the task's device cgroup allows {open} of the host's GPUs, and cannot be \
                 widened; {advice}"
            ),
        );
    } else if peers.is_empty() && own.len() < allocation.reach.len() {
        draft.warn(
            "no peers",
            format!("{asked}: no other GPU is linked; \"all\" gives peers over PCIe"),
        );
    } else if peers.is_empty() {
        draft.note("no peers", format!("{asked}: every possible peer is already an own GPU"));
    }
    Ok(peers)
}

/// Asking for peers without a GPU is a mistake, unless a scheduler chose how many GPUs there are.
pub fn refuse_without_gpu(draft: &mut Draft) -> Result<()> {
    let Some(asked) = requested(draft) else { return Ok(()) };
    ensure!(
        AllocationSource::of(draft.start, draft.admitted.pod()) != AllocationSource::Host,
        "{asked}: a container with no GPU has no peers; add gpushim/gpus"
    );
    draft.warn("no peers", format!("{asked}: the container has no GPU"));
    Ok(())
}

fn requested<'a>(draft: &Draft<'a>) -> Option<&'a Asked<Peers>> {
    draft.request.peers.as_ref().filter(|asked| asked.value != Peers::None)
}

/// Whether the job has GPUs on this host that the task cannot open. If the scheduler gives no GPU
/// count, the answer is yes when the task cannot open every GPU and got no peer.
fn cgroup_hides_peers(job: &Job, inventory: &Inventory, peers: &GpuSet) -> bool {
    let open = inventory.gpus.len();
    match job.gpu_count {
        Some(count) => count > open,
        None => {
            let is_confined = inventory.driver.as_ref().is_some_and(|d| open < d.cards.len());
            is_confined && peers.is_empty()
        }
    }
}
