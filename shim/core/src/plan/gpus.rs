//! The container's own GPUs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use gpushim_config::Gpus;

use super::draft::Draft;
use super::unconfirmed_job;
use crate::container::Container;
use crate::facts::gpu::{Gpu, GpuSet, Inventory};
use crate::facts::numbering::{Numbering, labels};
use crate::policy::{Allocation, AllocationSource};
use crate::request::Asked;

pub fn add(draft: &mut Draft, inventory: &Inventory, allocation: &Allocation) -> Result<GpuSet> {
    let Draft { container, request, facts, .. } = *draft;
    let all = &inventory.gpus;
    let from_engine =
        inventory.matching(|gpu| gpu.compute_nodes().all(|node| container.was_given(node)));
    let from_specs = allocation.select_from_specs(&facts.specs, inventory)?;

    // Each own GPU, with the first reason that was found for it.
    let mut own: BTreeMap<usize, &str> = BTreeMap::new();
    let mut claim = |gpus: &GpuSet, reason| {
        for gpu in gpus {
            own.entry(*gpu).or_insert(reason);
        }
    };
    claim(&from_engine, "already in the bundle");
    claim(&from_specs, "brought by a CDI spec");
    if let Some(asked) = &request.gpus {
        let numbering = Numbering::of(allocation.gpus.iter().copied(), all);
        claim(&select(draft, inventory, allocation, asked, &numbering)?, &asked.origin);
    }
    let mut by_variable = request.vendor_gpus.as_ref();
    // A pod's `all` already means its allocation.
    if request.is_images_default && allocation.source != AllocationSource::Pod {
        let mounted = chosen_by_mounts(container, inventory);
        claim(&mounted, "mounted by the engine");
        if [&from_engine, &from_specs, &mounted].iter().any(|gpus| !gpus.is_empty())
            && let Some(asked) = by_variable.take()
        {
            draft.note(asked, "not applied, as the container was given particular GPUs");
        }
    }
    for asked in by_variable.into_iter().chain(&facts.specs.from_inventory) {
        let numbering = Numbering::of_host(all);
        claim(&select(draft, inventory, allocation, asked, &numbering)?, &asked.origin);
    }
    if let Some(failure) = inventory.failure() {
        draft.warn("a GPU has failed", failure);
    }
    warn_if_withdrawn(draft)?;
    if request.allocated_gpus {
        check_default_gpus(draft, inventory, allocation)?;
        claim(&allocation.default_gpus, "the allocation");
    }

    let fabric_fault = inventory.driver.as_ref().and_then(|driver| driver.fabric_fault.as_ref());
    if let Some(fault) = fabric_fault
        && !own.is_empty()
    {
        draft.warn("CUDA may not start", fault);
    }

    let labels = labels(all);
    for (index, reason) in &own {
        let gpu = &all[*index];
        // The engine or a spec may have given the GPU under another path. It then needs no second
        // device node.
        if !from_engine.contains(index) && !from_specs.contains(index) {
            draft.give(gpu.compute_nodes().chain(&gpu.display));
        }
        draft.plan.gpus.push(gpu.info.uuid.clone());
        draft.note(format!("own {}", describe(gpu, &labels[*index])), reason);
    }
    Ok(own.into_keys().collect())
}

/// A rootless engine mounts every GPU's device node into a privileged container, which is no choice.
fn chosen_by_mounts(container: &Container, inventory: &Inventory) -> GpuSet {
    let mounted = inventory
        .matching(|gpu| gpu.compute_nodes().all(|node| container.was_given_as_mount(node)));
    if mounted.len() < inventory.gpus.len() { mounted } else { GpuSet::new() }
}

pub fn warn_if_withdrawn(draft: &mut Draft) -> Result<()> {
    let Some(asked) = &draft.request.withdrawn else { return Ok(()) };
    let reason = format!("{asked}: the kubelet has allocated none to this container");
    // An image's variable is no key that the user set.
    if !asked.is_gpushims_key() {
        draft.warn("no GPU", reason);
        return Ok(());
    }
    draft.warn_or_refuse("no GPU", reason)
}

pub fn describe(gpu: &Gpu, label: &str) -> String {
    format!("GPU {label} ({}, {})", gpu.info.pci, gpu.node.path.display())
}

fn check_default_gpus(
    draft: &mut Draft,
    inventory: &Inventory,
    allocation: &Allocation,
) -> Result<()> {
    if allocation.default_gpus.is_empty() {
        let listed = inventory.loaded_driver().context("the allocated GPUs")?.cards.len();
        ensure!(
            allocation.source != AllocationSource::Pod,
            "the kubelet allocated none of the node's {listed} GPUs; restart the device plugin"
        );
        draft.warn("no GPU", "the job can open none of the GPUs that its variables name");
    }
    Ok(())
}

fn select(
    draft: &mut Draft,
    inventory: &Inventory,
    allocation: &Allocation,
    asked: &Asked<Gpus>,
    numbering: &Numbering,
) -> Result<GpuSet> {
    let is_scheduled = allocation.source != AllocationSource::Host;
    if asked.value == Gpus::None {
        return Ok(GpuSet::new());
    }
    if asked.value == Gpus::All && is_scheduled && allocation.gpus.is_empty() {
        let reason = format!("{asked}: the allocation is empty");
        // An image's variable is no key that the user set.
        if asked.is_gpushims_key() {
            draft.warn_or_refuse("no GPU", reason)?;
        } else {
            draft.warn("no GPU", reason);
        }
        return Ok(GpuSet::new());
    }
    let origin = || asked.to_string();
    let listed = inventory.loaded_driver().with_context(origin)?.cards.len();
    ensure!(
        !inventory.gpus.is_empty(),
        "{asked}: this caller can open none of the host's {listed} GPUs; check its device cgroup and \
         the permissions of their device nodes"
    );
    if let Gpus::List(selectors) = &asked.value {
        for selector in selectors {
            inventory.check_unambiguous(selector).with_context(origin)?;
        }
    } else if allocation.source != AllocationSource::Pod {
        // "All" would silently lack a failed GPU. Pods are exempt: the kubelet names their GPUs by
        // UUID, and a device plugin, which asks for all, must go on serving the healthy ones.
        inventory.check_none_failed().with_context(origin)?;
    }
    let open = inventory.gpus.chunk_by(|a, b| a.info.card == b.info.card).count();
    if asked.value == Gpus::All && !is_scheduled && open < listed {
        draft.warn(asked, format!("this caller can open only {open} of the {listed} GPUs"));
    }
    let selected = allocation.select(&asked.value, numbering).with_context(origin)?;
    unconfirmed_job::limit(draft, inventory, asked, selected)
}
