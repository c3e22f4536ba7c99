//! The GPUs that a job's variables name.

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpushim_config::{GpuSelector, words};

use crate::facts::gpu::{GpuSet, Inventory};
use crate::facts::numbering::{Numbering, in_library_order};
use crate::scheduler::Job;
use crate::vendor::hides_every_gpu;

/// The GPUs that are allocated to a job. `scheduler_allocates_gpus` comes from the scheduler's
/// configuration, and is `None` if that did not have to be read.
pub fn allocated_to(
    job: &Job,
    inventory: &Inventory,
    scheduler_allocates_gpus: Option<bool>,
) -> Result<GpuSet> {
    if job.config_to_consult().is_some() && scheduler_allocates_gpus != Some(false) {
        return Ok(GpuSet::new());
    }
    Ok(gpus_of_job(job, inventory)?.into_iter().collect())
}

/// The GPUs that the job's variables name, in their order. A job with no such variable has every GPU
/// that it can open, unless its cluster is known to schedule GPUs.
pub fn gpus_of_job(job: &Job, inventory: &Inventory) -> Result<Vec<usize>> {
    let Some((name, value)) = job.visibility(inventory.vendor) else {
        return assigned(job, inventory).unwrap_or_else(|| without_variables(job, inventory));
    };
    let visible = listed(inventory, name, value, false);
    if job.scheduler.assigns_to_tasks {
        check_within_step(job, inventory, name, value)?;
    } else if let Some(Ok(assigned)) = assigned(job, inventory)
        && !visible.as_ref().is_ok_and(|gpus| gpus.iter().all(|gpu| assigned.contains(gpu)))
    {
        // The visibility variable comes from the shell that submitted the job, or counts within a
        // device cgroup that the caller has left.
        return Ok(assigned);
    }
    visible
}

/// The GPUs in the scheduler's own list, if the job has one.
fn assigned(job: &Job, inventory: &Inventory) -> Option<Result<Vec<usize>>> {
    let (name, value) = job.assignment()?;
    let has_mig = inventory.gpus.iter().any(|gpu| gpu.info.mig.is_some());
    if job.scheduler.assigns_to_tasks && has_mig && !inventory.hides_cards() {
        let remedy = "keep the job's CUDA_VISIBLE_DEVICES";
        return Some(Err(anyhow!("the job's {name}={value} does not name MIG devices; {remedy}")));
    }
    Some(listed(inventory, name, value, true))
}

fn without_variables(job: &Job, inventory: &Inventory) -> Result<Vec<usize>> {
    if job.cluster_schedules_gpus {
        return Ok(Vec::new());
    }
    if let Some(resource) = &job.unknown_resource
        && !inventory.hides_cards()
        && !inventory.gpus.is_empty()
    {
        bail!(
            "gpushim cannot tell whether the job's {resource} lists GPUs; set {} to the job's GPUs",
            inventory.vendor.table().visibility_variable
        );
    }
    Ok(in_library_order(&inventory.gpus, |_| true))
}

/// A confined task numbers its GPUs from 0. Outside its device cgroup, where an engine may have moved
/// the caller, those numbers name the GPUs of other jobs.
fn check_within_step(job: &Job, inventory: &Inventory, name: &str, value: &str) -> Result<()> {
    let indices = |list| -> Option<GpuSet> {
        words::split(list).ok()?.iter().map(|word| word.parse().ok()).collect()
    };
    if let Some((step_name, step_value)) = job.assignment()
        && let (Some(of_task), Some(of_step)) = (indices(value), indices(step_value))
        && !hides_every_gpu(value)
        && !inventory.hides_cards()
        && of_step.len() < inventory.gpus.len()
    {
        ensure!(
            of_task.is_subset(&of_step),
            "the job's {name}={value} is not within its {step_name}={step_value}, so it was changed, \
             or the container starts outside the job's device cgroup; set it to the UUIDs of the job's \
             GPUs"
        );
    }
    Ok(())
}

/// The GPUs in one of the job's variables. An index in an assignment counts the host's GPUs.
fn listed(
    inventory: &Inventory,
    name: &str,
    value: &str,
    is_assignment: bool,
) -> Result<Vec<usize>> {
    let all = &inventory.gpus;
    if hides_every_gpu(value) || all.is_empty() {
        return Ok(Vec::new());
    }
    let parse = || {
        let (words, open) = (words::split(value)?, in_library_order(all, |_| true));
        // A device cgroup that allows no more GPUs says which they are, whatever a site calls them.
        if is_assignment && inventory.hides_cards() && words.len() >= all.len() {
            return Ok(open);
        }
        let numbering = Numbering::of(open, all);
        let mut gpus = Vec::new();
        for word in words {
            let selector = selector(word)?;
            inventory.check_unambiguous(&selector)?;
            let found = match selector {
                GpuSelector::Indices(first, last) if is_assignment => {
                    by_host_index(inventory, first, last)?
                }
                _ => numbering.find(&selector)?,
            };
            ensure!(
                !found.is_empty(),
                "{word} is not one of the {} GPUs that the job can open",
                all.len()
            );
            gpus.extend(found);
        }
        Ok(gpus)
    };
    parse().with_context(|| format!("the job's {name}={value}"))
}

fn selector(word: &str) -> Result<GpuSelector> {
    // PBS escapes the commas of a list. HTCondor writes `CUDA0`, `OCL0` and `GPU-MIG-uuid`.
    let name = word.trim_end_matches('\\');
    let index = name.strip_prefix("CUDA").or(name.strip_prefix("OCL"));
    let mig = name.strip_prefix("GPU-").filter(|rest| rest.starts_with("MIG-"));
    let name = index.or(mig).unwrap_or(name);
    // A site's own label, such as `a1`, must not match the start of a UUID by chance.
    let is_label = name.len() < 8 && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let parsed = name.parse().ok();
    parsed.filter(|found| !(is_label && matches!(found, GpuSelector::UuidPrefix(_)))).with_context(
        || {
            format!(
                "{word:?} is neither an index nor a UUID; set CUDA_VISIBLE_DEVICES to the job's GPUs"
            )
        },
    )
}

fn by_host_index(inventory: &Inventory, first: usize, last: usize) -> Result<Vec<usize>> {
    let cards = inventory.loaded_driver()?.cards.get(first..=last).unwrap_or_default();
    Ok(inventory.matching(|gpu| cards.contains(&gpu.info.card)).into_iter().collect())
}
