//! Limiting CUDA or ROCm to the own GPUs, in a container that can open others too.

use anyhow::{Context, Result, ensure};
use gpushim_config::{GpuSelector, words};

use super::draft::Draft;
use super::mps;
use crate::facts::gpu::{GpuSet, Inventory, uuid_starts_with};
use crate::facts::numbering::in_library_order;
use crate::policy::gpus_of_job;
use crate::scheduler::Job;
use crate::vendor::hides_every_gpu;
use crate::wire::state::{OwnGpu, Visibility};

pub fn hide_other_gpus(
    draft: &mut Draft,
    inventory: &Inventory,
    own: &GpuSet,
    peers: &GpuSet,
) -> Result<()> {
    let Draft { start, container, request, .. } = *draft;
    let (all, vendor, table) = (&inventory.gpus, inventory.vendor, inventory.vendor.table());
    let open = in_library_order(all, |gpu| {
        own.contains(gpu)
            || peers.contains(gpu)
            || all[*gpu].compute_nodes().all(|node| container.can_open(node))
    });
    let current = draft.env(table.visibility_variable);
    // The container may have inherited the variables of a job that it is not part of.
    let has_value =
        |job: &&Job| job.visibility(vendor).map(|(_, value)| value) == current.as_deref();
    let foreign_job = start.foreign_job.as_ref().filter(|job| job.names_gpus()).filter(has_value);
    let job = foreign_job.or(start.job.as_ref().filter(|job| job.names_gpus()));
    let jobs_value = job.and_then(|job| job.visibility(vendor)).map(|(_, value)| value);
    if let Some(jobs_value) = jobs_value
        && !own.is_empty()
    {
        // A scheduler also sets variables such as HIP_VISIBLE_DEVICES to the job's list. HIP
        // applies them after the visibility variable, so they must number the own GPUs from 0.
        for name in table.second_filters {
            if draft.env(name).as_deref() == Some(jobs_value) {
                draft.set_env(
                    name,
                    &words::join(0..own.len(), ","),
                    "HIP numbers the own GPUs from 0",
                );
            }
        }
    }
    // A value that the container inherited from its job counts the caller's GPUs, not the container's.
    let inherited_from = if jobs_value == current.as_deref() { job } else { None };
    let opens_only_own = open.len() == own.len();
    if open.is_empty() || (opens_only_own && inherited_from.is_none() && request.mps.is_none()) {
        return Ok(());
    }

    // vLLM and others cannot parse a UUID here, so UUIDs are used only where an ordinal is ambiguous.
    // The MPS variable is checked, and not the request, because a device plugin can set it too.
    let by_uuid = (table.supports_mps && draft.env(mps::PIPE_VARIABLE).is_some())
        || inventory.failure().is_some()
        || open.iter().any(|gpu| all[*gpu].info.mig.is_some());
    let mut named: Vec<(usize, OwnGpu)> = Vec::new();
    for (ordinal, gpu) in open.iter().enumerate().filter(|(_, gpu)| own.contains(gpu)) {
        let uuid = all[*gpu].info.uuid.clone();
        let name = if by_uuid { uuid.clone() } else { ordinal.to_string() };
        named.push((*gpu, OwnGpu { uuid, name }));
    }
    let visibility = Visibility { vendor, own: named.iter().map(|(_, gpu)| gpu.clone()).collect() };
    let value = match (inherited_from, current) {
        (Some(job), _) => {
            let job_order = match gpus_of_job(job, inventory) {
                Err(_) if foreign_job.is_some() => Vec::new(),
                order => order?,
            };
            named.sort_by_key(|(gpu, _)| job_order.iter().position(|other| other == gpu));
            words::join(named.iter().map(|(_, gpu)| &gpu.name), ",")
        }
        (None, Some(value)) if !own.is_empty() => {
            visibility.translate(&value).context("the container's environment")?
        }
        (None, _) => visibility.all(),
    };
    let reason = format!("the own GPUs among the {} that the container can open", open.len());
    draft.set_env(table.visibility_variable, &value, &reason);
    if let Some((name, value)) = table.pci_order {
        draft.set_env(name, value, "so that GPU indices follow PCI order");
    }
    draft.plan.visibility = Some(visibility);
    Ok(())
}

impl Visibility {
    /// Users count only the own GPUs, while the library counts every GPU that it can open. This turns
    /// a user's value of the visibility variable into one that names the same GPUs to the library.
    pub(crate) fn translate(&self, value: &str) -> Result<String> {
        if hides_every_gpu(value) {
            return Ok(value.to_owned());
        }
        if value.trim().eq_ignore_ascii_case("all") {
            return Ok(self.all());
        }
        // CUDA stops reading the list at the first entry that names no GPU.
        let words = words::split(value)?;
        let names: Vec<&str> = words.iter().map_while(|word| self.name_of(word)).collect();
        ensure!(
            !names.is_empty(),
            "{}={value} names none of the container's own GPUs; count those from 0 (it has {}), or \
             unset it",
            self.vendor.table().visibility_variable,
            self.own.len()
        );
        Ok(names.join(","))
    }

    fn all(&self) -> String {
        words::join(self.own.iter().map(|gpu| &gpu.name), ",")
    }

    fn name_of(&self, word: &str) -> Option<&str> {
        match word.parse().ok()? {
            GpuSelector::Indices(index, last) if index == last => Some(&self.own.get(index)?.name),
            GpuSelector::UuidPrefix(prefix) | GpuSelector::MigUuidPrefix(prefix) => {
                let mut found = self.own.iter().filter(|gpu| uuid_starts_with(&gpu.uuid, &prefix));
                match (found.next(), found.next()) {
                    (Some(only), None) => Some(&only.name),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}
