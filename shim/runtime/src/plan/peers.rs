//! GPUs that the container may reach over CUDA IPC, and does not compute on.

use anyhow::{Result, ensure};
use gpushim_config::Peers;

use super::gpus::describe;
use super::{Inputs, Plan};
use crate::allocation::job::Job;
use crate::allocation::numbering::labels;
use crate::allocation::{Allocation, GpuSet, Holder};

pub(super) fn add(
    plan: &mut Plan,
    inputs: &Inputs,
    allocation: &Allocation,
    own: &GpuSet,
) -> Result<GpuSet> {
    let mut peers = GpuSet::new();
    let Some(asked) = inputs.request.peers.as_ref().filter(|asked| asked.value != Peers::None)
    else {
        return Ok(peers);
    };
    if own.is_empty() {
        ensure!(
            allocation.holder != Holder::Host,
            "{asked}: a container with no GPU has no peers; add gpushim/gpus"
        );
        plan.warn("no peers", format!("{asked}: the container has no GPU"));
        return Ok(peers);
    }

    let all = &inputs.inventory.gpus;
    let is_whole = |gpu: &&usize| all[**gpu].facts.mig.is_none();
    if !own.iter().any(|gpu| is_whole(&gpu)) {
        plan.warn("no peers", format!("{asked}: a MIG device cannot reach another GPU's memory"));
        return Ok(peers);
    }
    let labels = labels(all);
    for &index in allocation.reach.difference(own).filter(is_whole) {
        let gpu = &all[index];
        let linked_to = own.iter().find(|own| all[**own].facts.is_linked_to(&gpu.facts));
        let link = inputs.inventory.vendor.link_name(&gpu.facts);
        let reason = match linked_to {
            Some(own) => format!("{asked}: {link} to GPU {}", labels[*own]),
            None if asked.value == Peers::All => asked.to_string(),
            None => continue,
        };
        plan.give(&gpu.node, inputs.container);
        plan.peers.push(gpu.facts.uuid.clone());
        plan.note(format!("peer {}", describe(gpu, &labels[index])), reason);
        peers.insert(index);
    }
    let held_by_job = Job::of(inputs.container).map(|job| job.count_on_node());
    let confined =
        inputs.inventory.driver.as_ref().is_some_and(|driver| all.len() < driver.slots.len());
    if held_by_job
        .is_some_and(|held| held.map_or(confined && peers.is_empty(), |held| held > all.len()))
    {
        plan.warn(
            "peers are out of reach",
            format!(
                "{asked}: this task's device cgroup opens {} of the node's GPUs, and cannot be widened; \
                 under Slurm add --gres-flags=allow-task-sharing, or use --gpus-per-node",
                all.len()
            ),
        );
    } else if peers.is_empty() && own.len() < allocation.reach.len() {
        plan.warn(
            "no peers",
            format!("{asked}: no other GPU is linked; \"all\" gives peers over PCIe"),
        );
    } else if peers.is_empty() {
        plan.note("no peers", format!("{asked}: every GPU within reach is the container's own"));
    }
    Ok(peers)
}
