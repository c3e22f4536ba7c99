//! The container's own GPUs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gpushim_config::Gpus;

use super::{Inputs, Plan};
use crate::allocation::{Allocation, GpuSet, Holder};
use crate::container::is_same;
use crate::node::nvidia::{Gpu, is_gpu_node};
use crate::request::Asked;

pub(super) const NO_DRIVER: &str =
    "no NVIDIA driver is loaded on this node; load it, or run the container on a node with GPUs";

pub(super) fn add(plan: &mut Plan, inputs: &Inputs, allocation: &Allocation) -> Result<GpuSet> {
    let Inputs { container, request, specs, inventory, .. } = *inputs;
    let all = &inventory.gpus;
    // Each own GPU, and the first reason found for it.
    let mut own: BTreeMap<usize, String> = BTreeMap::new();
    let mut claim = |gpus: GpuSet, reason: &dyn ToString| {
        for gpu in gpus {
            own.entry(gpu).or_insert_with(|| reason.to_string());
        }
    };

    let given = |gpu: &usize| container.given_devices().any(|d| is_same(d, &all[*gpu].node));
    claim((0..all.len()).filter(given).collect(), &"already in the bundle");
    claim(from_spec_files(inputs, allocation)?, &"brought by a CDI spec");
    if let Some(asked) = &request.gpus {
        claim(select(plan, inputs, allocation, asked, &allocation.gpus)?, asked);
    }
    let as_in_nvidia_smi = (0..all.len()).collect();
    for asked in request.vendor_gpus.iter().chain(&specs.discovered) {
        claim(select(plan, inputs, allocation, asked, &as_in_nvidia_smi)?, asked);
    }
    if request.job_gpus {
        let asked = Asked { value: Gpus::All, origin: "the job's GPUs".into() };
        claim(select(plan, inputs, allocation, &asked, &allocation.gpus)?, &asked);
    }

    for (index, reason) in &own {
        let gpu = &all[*index];
        // Under another name, a second node of the same GPU would only confuse.
        let same = |node: &gpushim_cdi::DeviceNode| {
            (node.major, node.minor) == (gpu.node.major, gpu.node.minor)
        };
        if !given(index) && !specs.nodes().any(same) {
            plan.give(&gpu.node, container);
        }
        plan.gpus.push(gpu.facts.uuid.clone());
        plan.note(format!("own {}", describe(*index, gpu)), reason);
    }
    Ok(own.into_keys().collect())
}

pub(super) fn describe(index: usize, gpu: &Gpu) -> String {
    format!("GPU {index} ({}, {})", gpu.facts.pci, gpu.node.path.display())
}

fn select(
    plan: &mut Plan,
    inputs: &Inputs,
    allocation: &Allocation,
    asked: &Asked<Gpus>,
    numbering: &GpuSet,
) -> Result<GpuSet> {
    let inventory = inputs.inventory;
    if asked.value == Gpus::All && allocation.gpus.is_empty() && allocation.holder != Holder::Host {
        plan.warn("no GPU", format!("{asked}: the allocation is empty"));
        return Ok(GpuSet::new());
    }
    if asked.value == Gpus::None {
        return Ok(GpuSet::new());
    }
    let driver = inventory.driver.as_ref().with_context(|| format!("{asked}: {NO_DRIVER}"))?;
    ensure!(
        !inventory.gpus.is_empty(),
        "{asked}: this caller can open none of the node's {} GPUs; check its device cgroup and the \
         permissions of /dev/nvidia*",
        driver.slots.len()
    );
    let (open, listed) = (inventory.gpus.len(), driver.slots.len());
    if allocation.holder == Holder::Host && open < listed {
        plan.warn(
            asked.to_string(),
            format!("counts the {open} of {listed} GPUs that this caller can open"),
        );
    }
    allocation.select(&asked.value, numbering, &inventory.gpus).with_context(|| asked.to_string())
}

/// A spec file is no way around the allocation.
fn from_spec_files(inputs: &Inputs, allocation: &Allocation) -> Result<GpuSet> {
    let mut gpus = GpuSet::new();
    for device in &inputs.specs.defined {
        for node in device.edits.device_nodes.iter().filter(|n| is_gpu_node(n.major, n.minor)) {
            let mut allowed = allocation.gpus.iter();
            let gpu = allowed.find(|gpu| inputs.inventory.gpus[**gpu].node.minor == node.minor);
            gpus.insert(*gpu.with_context(|| {
                format!(
                    "{}: {} in {} is not a GPU that this caller may have; `gpushimctl list` shows those",
                    device.name,
                    node.on_host().display(),
                    device.file.display()
                )
            })?);
        }
    }
    Ok(gpus)
}
