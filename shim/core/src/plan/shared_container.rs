//! The GPUs of a container that all the tasks of a job step share, as they do under Pyxis.

use anyhow::Result;
use gpushim_config::Gpus;

use super::draft::Draft;
use crate::facts::GpuFacts;
use crate::policy::Allocation;
use crate::scheduler::Job;
use crate::vendor::Vendor;

/// Returns false, and adds nothing, if the container is not shared or its step has no GPU.
///
/// A shared container's variables would overwrite those of each task. So it gets every GPU's device
/// node and no visibility variable, and Slurm's cgroups and variables keep the tasks apart.
pub fn add_every_gpu(draft: &mut Draft, facts: &GpuFacts, allocation: &Allocation) -> Result<bool> {
    let Draft { start, container, request, .. } = *draft;
    let Some(nodes) = facts.every_gpu_node.as_ref().filter(|nodes| !nodes.is_empty()) else {
        return Ok(false);
    };
    let declines =
        request.gpus.iter().chain(&request.vendor_gpus).any(|asked| asked.value == Gpus::None);
    // The task that builds the container may have no GPU while the others do.
    let step_has_gpus =
        !allocation.gpus.is_empty() || start.job.as_ref().is_some_and(Job::has_gpus_on_host);
    if declines || !step_has_gpus {
        return Ok(false);
    }

    draft.serves_every_task = true;
    draft.give(nodes);
    draft.note(
        "every GPU's device node",
        "the step's tasks share this container, and Slurm confines each",
    );
    if let Some(asked) = request.gpus.as_ref().filter(|asked| asked.value != Gpus::All) {
        draft.warn_or_refuse(
            asked,
            "this has no effect under Pyxis, where each task has the GPUs that Slurm gives it; \
             unset it, and choose GPUs with srun's flags",
        )?;
    }
    for name in Vendor::all().map(|vendor| vendor.table().visibility_variable) {
        if container.env(name).is_some() {
            draft.plan.unset.push(name);
            draft.note(name, "left to each task");
        }
    }
    Ok(true)
}
