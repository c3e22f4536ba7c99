//! Requests that start near a job, but whose job gpushim cannot confirm.

use anyhow::{Context, Result};
use gpushim_config::Gpus;

use super::draft::Draft;
use crate::facts::gpu::{GpuSet, Inventory};
use crate::policy::allocated_to;
use crate::request::Asked;

/// Limits the GPUs that `asked` has selected. A job's variables that an image may have written can
/// narrow `all`, but do not change what a name or an index means.
pub fn limit(
    draft: &mut Draft,
    inventory: &Inventory,
    asked: &Asked<Gpus>,
    selected: GpuSet,
) -> Result<GpuSet> {
    let Draft { start, facts, .. } = *draft;
    let is_all = asked.value == Gpus::All;
    let Some(job) = start.unconfirmed_job() else { return Ok(selected) };
    let schedules_gpus = facts.gpus.as_ref().and_then(|gpus| gpus.scheduler_allocates_gpus);
    let listed = allocated_to(job, inventory, schedules_gpus);
    if !is_all {
        if !listed.is_ok_and(|listed| selected.is_subset(&listed)) {
            let reason = format!(
                "this counts the host's GPUs, and names one that the job {job} in the container's \
                 environment does not list; to use a job's GPUs, name them by UUID"
            );
            draft.warn(asked, reason);
        }
        return Ok(selected);
    }
    let remedy =
        "its indices count the host's GPUs here, so name the GPUs by UUID to be sure of them";
    let listed = listed.with_context(|| format!("{asked} is limited by {job} ({remedy})"))?;
    if listed != selected {
        let count = listed.len();
        let reason = format!(
            "limited to the {count} GPUs of the job {job} in the container's environment; {remedy}"
        );
        if listed.is_empty() && asked.is_gpushims_key() {
            draft.warn_or_refuse(asked, reason)?;
        } else {
            draft.warn(asked, reason);
        }
    }
    Ok(&selected & &listed)
}
