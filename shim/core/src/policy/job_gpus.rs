//! The GPUs that a job's variables name.

use anyhow::{Context, Result, ensure};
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
    let all = &inventory.gpus;
    let open = in_library_order(all, |_| true);
    let Some((name, value)) = job.visibility(inventory.vendor).or(job.assignment()) else {
        return Ok(if job.cluster_schedules_gpus { Vec::new() } else { open });
    };
    if hides_every_gpu(value) || all.is_empty() {
        return Ok(Vec::new());
    }
    let parse = || {
        let words = words::split(value)?;
        let is_assignment = job.assignment().is_some();
        // A device cgroup that allows just as many GPUs says which they are, whatever a site calls them.
        if is_assignment && inventory.hides_cards() && words.len() == all.len() {
            return Ok(open.clone());
        }
        let numbering = Numbering::of(open.iter().copied(), all);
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
