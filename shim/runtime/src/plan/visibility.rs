//! Keeping CUDA or ROCm to the own GPUs, where the container can open more.

use anyhow::{Context, Result, ensure};
use gpushim_config::{GpuSelector, words};
use serde::{Deserialize, Serialize};

use super::{Inputs, Plan};
use crate::allocation::GpuSet;
use crate::allocation::job::{Job, names_no_gpu};
use crate::allocation::numbering::{in_library_order, uuid_starts_with};
use crate::node::gpu::Vendor;

pub const DEVICE_ORDER: &str = "CUDA_DEVICE_ORDER";

/// The own GPUs, in the order that the vendor's library counts them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Visibility {
    pub vendor: Vendor,
    own: Vec<OwnGpu>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct OwnGpu {
    uuid: String,
    /// What the library calls it inside the container.
    name: String,
}

impl Visibility {
    fn all(&self) -> String {
        words::join(self.own.iter().map(|gpu| &gpu.name), ",")
    }

    /// Rewrites a value that counts within the own GPUs, so that it names the same ones.
    pub fn translate(&self, value: &str) -> Result<String> {
        if names_no_gpu(value) {
            return Ok(value.to_owned());
        }
        if value.trim().eq_ignore_ascii_case("all") {
            return Ok(self.all());
        }
        // CUDA reads such a list up to the first entry that names nothing.
        let words = words::split(value)?;
        let names: Vec<&str> = words.iter().map_while(|word| self.name_of(word)).collect();
        ensure!(
            !names.is_empty(),
            "{}={value} names none of the container's own GPUs; count those from 0 (it has {}), or \
             unset it",
            self.vendor.visible_devices(),
            self.own.len()
        );
        Ok(names.join(","))
    }

    fn name_of(&self, word: &str) -> Option<&str> {
        match word.parse().ok()? {
            GpuSelector::Indices(index, last) if index == last => Some(&self.own.get(index)?.name),
            GpuSelector::UuidPrefix(prefix) | GpuSelector::MigUuidPrefix(prefix) => {
                let mut found = self.own.iter().filter(|gpu| uuid_starts_with(&gpu.uuid, &prefix));
                found.next().filter(|_| found.next().is_none()).map(|gpu| &*gpu.name)
            }
            _ => None,
        }
    }
}

pub(super) fn hide_other_gpus(
    plan: &mut Plan,
    inputs: &Inputs,
    own: &GpuSet,
    peers: &GpuSet,
) -> Result<()> {
    let Inputs { container, request, inventory, .. } = *inputs;
    let (all, vendor) = (&inventory.gpus, inventory.vendor);
    let opens = |gpu: &usize| {
        own.contains(gpu)
            || peers.contains(gpu)
            || all[*gpu].compute_nodes().all(|node| container.can_open(node))
    };
    let open = in_library_order(all, opens);
    let current = plan.env(vendor.visible_devices(), container).map(String::from);
    // A job's value counts among the caller's GPUs, which are not the container's.
    let job = Job::of(container).filter(Job::has_gpus);
    let jobs_value = job.as_ref().and_then(|job| job.visible(vendor)).map(|(_, value)| value);
    if vendor == Vendor::Amd && !own.is_empty() {
        disarm_hips_filter(plan, inputs, jobs_value, own.len());
    }
    let job = job.filter(|_| jobs_value == current.as_deref());
    let mps = request.mps.is_some();
    // A device plugin can have made the container a client too.
    let under_mps =
        plan.env("CUDA_MPS_PIPE_DIRECTORY", container).is_some() && vendor == Vendor::Nvidia;
    if open.is_empty() || open.len() == own.len() && job.is_none() && !mps {
        return Ok(());
    }

    // vLLM and others cannot read a UUID here, so one is used only where an ordinal is ambiguous.
    let by_uuid = under_mps
        || inventory.failure().is_some()
        || open.iter().any(|gpu| all[*gpu].facts.mig.is_some());
    let mut named: Vec<(usize, OwnGpu)> = Vec::new();
    for (ordinal, gpu) in open.iter().enumerate().filter(|(_, gpu)| own.contains(gpu)) {
        let uuid = all[*gpu].facts.uuid.clone();
        let name = if by_uuid { uuid.clone() } else { ordinal.to_string() };
        named.push((*gpu, OwnGpu { uuid, name }));
    }
    let view = Visibility { vendor, own: named.iter().map(|(_, gpu)| gpu.clone()).collect() };
    let value = match (job, current) {
        (Some(job), _) => {
            let job_order = job.gpus(inventory)?;
            named.sort_by_key(|(gpu, _)| job_order.iter().position(|other| other == gpu));
            words::join(named.iter().map(|(_, gpu)| &gpu.name), ",")
        }
        (None, Some(value)) if !own.is_empty() => {
            view.translate(&value).context("the container's environment")?
        }
        (None, _) => view.all(),
    };
    let reason = format!("the own GPUs among the {} that the container can open", open.len());
    plan.set_env(vendor.visible_devices(), &value, &reason);
    if vendor == Vendor::Nvidia {
        plan.set_env(DEVICE_ORDER, "PCI_BUS_ID", "the order that those are counted in");
    }
    plan.visibility = Some(view);
    Ok(())
}

/// HIP filters what ROCm shows a second time, by variables that a scheduler gives the same value.
fn disarm_hips_filter(plan: &mut Plan, inputs: &Inputs, jobs_value: Option<&str>, own: usize) {
    for name in ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"] {
        if jobs_value.is_some() && plan.env(name, inputs.container) == jobs_value {
            plan.set_env(name, &words::join(0..own, ","), "HIP counts among the own GPUs");
        }
    }
}
