//! Which of the host's GPUs a container may compute on, and which it may have as peers.

use anyhow::{Context, Result, ensure};
use gpushim_config::{Gpus, Permission, words};

use super::pod::Pod;
use crate::container::Container;
use crate::facts::gpu::{Gpu, GpuSet, Inventory};
use crate::facts::numbering::{Numbering, in_library_order};
use crate::facts::specs::SpecDevices;
use crate::scheduler::Job;
use crate::start::Start;
use crate::vendor::hides_every_gpu;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AllocationSource {
    /// No scheduler is involved, and the caller may use every GPU that it can open.
    Host,
    Job,
    Pod,
}

impl AllocationSource {
    pub fn of(start: &Start, pod: Option<&Pod>) -> Self {
        match (pod, &start.job) {
            (Some(_), _) => Self::Pod,
            (None, Some(_)) => Self::Job,
            (None, None) => Self::Host,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Allocation {
    pub source: AllocationSource,
    /// The GPUs that may be own GPUs.
    pub gpus: GpuSet,
    /// The GPUs that a container gets if it names none. A grant widens `gpus`, but not this.
    pub default_gpus: GpuSet,
    /// The GPUs that may be peers.
    pub reach: GpuSet,
}

impl Allocation {
    /// `scheduler_allocates_gpus` comes from the scheduler's configuration, and is `None` if that
    /// did not have to be read.
    pub fn of(
        start: &Start,
        pod: Option<&Pod>,
        inventory: &Inventory,
        scheduler_allocates_gpus: Option<bool>,
    ) -> Result<Self> {
        if let Some(pod) = pod {
            return Self::of_pod(pod, start.container, inventory);
        }
        let every_gpu = inventory.matching(|_| true);
        let gpus = match &start.job {
            None => every_gpu.clone(),
            Some(job)
                if job.config_to_consult().is_some() && scheduler_allocates_gpus != Some(false) =>
            {
                GpuSet::new()
            }
            Some(job) => gpus_of_job(job, inventory)?.into_iter().collect(),
        };
        // A job that has no GPU gets no access to the GPUs of other jobs.
        let reach = if gpus.is_empty() { GpuSet::new() } else { every_gpu };
        Ok(Self {
            source: AllocationSource::of(start, None),
            default_gpus: gpus.clone(),
            gpus,
            reach,
        })
    }

    fn of_pod(pod: &Pod, container: &Container, inventory: &Inventory) -> Result<Self> {
        if inventory.driver.is_some() {
            for uuid in pod.container_allocations().flat_map(|given| given.uuids(inventory.vendor))
            {
                ensure!(
                    inventory.gpus.iter().any(|gpu| gpu.info.uuid == uuid),
                    "the kubelet allocated {uuid}, which this node no longer has; restart the device \
                     plugin, and replace the pod"
                );
            }
        }
        let is_from_engine = |gpu: &Gpu| gpu.compute_nodes().all(|node| container.was_given(node));
        let of_container = inventory.matching(|gpu| {
            is_from_engine(gpu) || pod.container_allocations().any(|given| given.includes(gpu))
        });
        let of_pod = inventory.matching(|gpu| {
            is_from_engine(gpu) || pod.pod_allocations().any(|given| given.includes(gpu))
        });
        let widened_by = |permission, gpus| {
            if pod.has_grant(permission) { inventory.matching(|_| true) } else { gpus }
        };
        Ok(Self {
            source: AllocationSource::Pod,
            gpus: widened_by(Permission::Gpus, of_container.clone()),
            default_gpus: of_container,
            reach: widened_by(Permission::Peers, of_pod),
        })
    }

    /// The GPUs that `wanted` names in `numbering`. Fails for any that is outside the allocation.
    pub fn select(&self, wanted: &Gpus, numbering: &Numbering) -> Result<GpuSet> {
        let selectors = match wanted {
            Gpus::None => return Ok(GpuSet::new()),
            Gpus::All => return Ok(self.gpus.clone()),
            Gpus::List(selectors) => selectors,
        };
        let mut selected = GpuSet::new();
        for selector in selectors {
            let found = numbering.find(selector)?;
            ensure!(
                !found.is_empty() && found.iter().all(|gpu| self.gpus.contains(gpu)),
                "there is no GPU {selector} to give: {}",
                self.describe(numbering)
            );
            selected.extend(found);
        }
        Ok(selected)
    }

    /// The GPUs that spec files bring. Fails for any that is outside the allocation, so that a spec
    /// file is no way around it.
    pub fn select_from_specs(&self, specs: &SpecDevices, inventory: &Inventory) -> Result<GpuSet> {
        let all = &inventory.gpus;
        let brought =
            inventory.matching(|gpu| gpu.compute_nodes().all(|node| specs.includes(node)));
        let vendor = specs.vendor();
        for device in &specs.defined {
            for node in &device.edits.device_nodes {
                let is_gpu = vendor.is_some_and(|v| v.table().is_gpu_node(node.major, node.minor));
                let is_allocated = self.gpus.iter().any(|gpu| all[*gpu].node.is_same_device(node));
                // MIG devices share their parent's device node. Only a MIG device's last device
                // node, which belongs to its compute instance, is unique to it.
                let completes_another_gpu = brought.difference(&self.gpus).any(|gpu| {
                    all[*gpu].compute_nodes().last().is_some_and(|last| last.is_same_device(node))
                });
                ensure!(
                    (is_allocated || !is_gpu) && !completes_another_gpu,
                    "{}: {} in {} is not a GPU that this caller may have; `gpushimctl list` shows those",
                    device.name,
                    node.on_host().display(),
                    device.file.display()
                );
            }
        }
        Ok(brought)
    }

    fn describe(&self, numbering: &Numbering) -> String {
        let subject = match self.source {
            AllocationSource::Host => "this caller can open",
            AllocationSource::Job => "this job holds",
            AllocationSource::Pod => "by the kubelet's checkpoint, this container holds",
        };
        let allocated = numbering.labels().filter(|(gpu, _)| self.gpus.contains(gpu));
        let labels = words::join(allocated.map(|(_, label)| label), ",");
        match self.gpus.len() {
            0 => format!("{subject} none"),
            1 => format!("{subject} 1 GPU ({labels}); ask for that one, or for \"all\""),
            count => {
                format!("{subject} {count} GPUs ({labels}); ask for some of them, or for \"all\"")
            }
        }
    }
}

/// The GPUs that the job's visibility variable names, in the variable's order. With no such variable,
/// only the job's device cgroup confines it, and it has every GPU that it can open.
pub fn gpus_of_job(job: &Job, inventory: &Inventory) -> Result<Vec<usize>> {
    let all = &inventory.gpus;
    let open = in_library_order(all, |_| true);
    let Some((name, value)) = job.visibility(inventory.vendor) else { return Ok(open) };
    if hides_every_gpu(value) || all.is_empty() {
        return Ok(Vec::new());
    }
    let numbering = Numbering::of(open, all);
    let parse = || {
        let mut gpus = Vec::new();
        for word in words::split(value)? {
            let selector = word.parse()?;
            inventory.check_unambiguous(&selector)?;
            let found = numbering.find(&selector)?;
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
