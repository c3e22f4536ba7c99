//! The container's own GPUs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::DeviceNode;
use gpushim_config::Gpus;

use super::{Inputs, Plan};
use crate::allocation::numbering::{Numbering, labels};
use crate::allocation::{Allocation, GpuSet, Holder};
use crate::node::Inventory;
use crate::node::gpu::{Driver, Gpu};
use crate::request::Asked;

pub(super) fn driver(inventory: &Inventory) -> Result<&Driver> {
    inventory.driver.as_ref().with_context(|| {
        format!(
            "no {} driver is loaded on this node; load it, or run the container on a node with GPUs",
            inventory.vendor
        )
    })
}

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

    let given = |gpu: &usize| all[*gpu].compute_nodes().all(|node| container.was_given(node));
    claim((0..all.len()).filter(given).collect(), &"already in the bundle");
    claim(from_spec_files(inputs, allocation)?, &"brought by a CDI spec");
    let within_allocation = Numbering::of(allocation.gpus.iter().copied(), all);
    if let Some(asked) = &request.gpus {
        claim(select(plan, inputs, allocation, asked, &within_allocation)?, asked);
    }
    let as_in_nvidia_smi = Numbering::of_node(all);
    for asked in request.vendor_gpus.iter().chain(&specs.discovered) {
        claim(select(plan, inputs, allocation, asked, &as_in_nvidia_smi)?, asked);
    }
    if let Some(failure) = inventory.failure() {
        plan.warn("a GPU has failed", failure);
    }
    if let Some(asked) = &request.unmet {
        plan.warn("no GPU", format!("{asked}: the kubelet has allocated none to this container"));
    }
    if request.held_gpus {
        if allocation.held.is_empty() {
            let driver = driver(inventory).context("the allocated GPUs")?;
            let listed = driver.slots.len();
            ensure!(
                allocation.holder != Holder::Pod,
                "the kubelet allocated none of the node's {listed} GPUs; restart the device plugin"
            );
            plan.warn("no GPU", "the job can open none of those that it names");
        }
        claim(allocation.held.clone(), &"the allocation");
    }

    let labels = labels(all);
    for (index, reason) in &own {
        let gpu = &all[*index];
        // Under another name, a second node of the same GPU would only confuse.
        if !given(index) && !is_in_specs(gpu, inputs) {
            gpu.compute_nodes().chain(&gpu.display).for_each(|node| plan.give(node, container));
        }
        plan.gpus.push(gpu.facts.uuid.clone());
        plan.note(format!("own {}", describe(gpu, &labels[*index])), reason);
    }
    Ok(own.into_keys().collect())
}

pub(super) fn describe(gpu: &Gpu, label: &str) -> String {
    format!("GPU {label} ({}, {})", gpu.facts.pci, gpu.node.path.display())
}

fn is_in_specs(gpu: &Gpu, inputs: &Inputs) -> bool {
    gpu.compute_nodes().all(|node| inputs.specs.nodes().any(|other| other.is_same_device(node)))
}

fn select(
    plan: &mut Plan,
    inputs: &Inputs,
    allocation: &Allocation,
    asked: &Asked<Gpus>,
    numbering: &Numbering,
) -> Result<GpuSet> {
    let inventory = inputs.inventory;
    if asked.value == Gpus::All && allocation.gpus.is_empty() && allocation.holder != Holder::Host {
        plan.warn("no GPU", format!("{asked}: the allocation is empty"));
        return Ok(GpuSet::new());
    }
    if asked.value == Gpus::None {
        return Ok(GpuSet::new());
    }
    let driver = driver(inventory).with_context(|| asked.to_string())?;
    ensure!(
        !inventory.gpus.is_empty(),
        "{asked}: this caller can open none of the node's {} GPUs; check its device cgroup and the \
         permissions of their nodes",
        driver.slots.len()
    );
    if let Gpus::List(selectors) = &asked.value {
        selectors
            .iter()
            .try_for_each(|selector| inventory.check_countable(selector))
            .with_context(|| asked.to_string())?;
    } else if allocation.holder != Holder::Pod {
        // A pod's GPUs are recorded by UUID, and a device plugin must go on serving the others.
        inventory.check_none_failed().with_context(|| asked.to_string())?;
    }
    let cards = inventory.gpus.chunk_by(|a, b| a.facts.card == b.facts.card);
    let (open, listed) = (cards.count(), driver.slots.len());
    if allocation.holder == Holder::Host && open < listed {
        plan.warn(
            asked.to_string(),
            format!("counts the {open} of {listed} GPUs that this caller can open"),
        );
    }
    allocation.select(&asked.value, numbering).with_context(|| asked.to_string())
}

/// A spec file is no way around the allocation.
fn from_spec_files(inputs: &Inputs, allocation: &Allocation) -> Result<GpuSet> {
    let Inputs { specs, inventory, .. } = *inputs;
    let all = &inventory.gpus;
    let brought: GpuSet = (0..all.len()).filter(|gpu| is_in_specs(&all[*gpu], inputs)).collect();
    let is_gpu = |node: &DeviceNode| {
        specs.vendor.is_some_and(|vendor| vendor.is_gpu_node(node.major, node.minor))
    };
    for device in &specs.defined {
        for node in &device.edits.device_nodes {
            let uses = |gpu: &usize| {
                all[*gpu].compute_nodes().last().is_some_and(|own| own.is_same_device(node))
            };
            let within = allocation.gpus.iter().any(|gpu| all[*gpu].node.is_same_device(node));
            ensure!(
                (within || !is_gpu(node)) && !brought.difference(&allocation.gpus).any(uses),
                "{}: {} in {} is not a GPU that this caller may have; `gpushimctl list` shows those",
                device.name,
                node.on_host().display(),
                device.file.display()
            );
        }
    }
    Ok(brought)
}
