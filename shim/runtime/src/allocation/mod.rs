//! Who may have what. A request is a wish: these bound it.

pub mod job;
mod kubelet;
pub mod numbering;
pub mod pod;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use gpushim_config::{Gpus, words};

use self::job::Job;
use self::numbering::Numbering;
use self::pod::Pod;
use crate::container::Container;
use crate::node::Inventory;

/// GPUs, as places in `Inventory::gpus`, and so in PCI order.
pub type GpuSet = BTreeSet<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    /// An engine or a user, with whatever GPUs it can open.
    Host,
    Job,
    Pod,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    pub holder: Holder,
    /// The GPUs that may be own GPUs.
    pub gpus: GpuSet,
    /// Those of them that a scheduler gave. A grant widens `gpus`, and gives nothing unasked.
    pub held: GpuSet,
    /// The GPUs that may be peers.
    pub reach: GpuSet,
}

impl Allocation {
    pub fn of(container: &Container, pod: Option<&Pod>, inventory: &Inventory) -> Result<Self> {
        if let Some(pod) = pod {
            return pod.allocation(container, inventory);
        }
        let reach: GpuSet = (0..inventory.gpus.len()).collect();
        let (holder, gpus) = match Job::of(container) {
            None => (Holder::Host, reach.clone()),
            Some(job) if job.was_given_none(container) => (Holder::Job, GpuSet::new()),
            Some(job) => (Holder::Job, job.gpus(inventory)?.into_iter().collect()),
        };
        // With no GPU of its own, a job is given no way to anyone else's.
        let reach = if gpus.is_empty() { GpuSet::new() } else { reach };
        Ok(Self { holder, held: gpus.clone(), gpus, reach })
    }

    /// The GPUs that `wanted` names, with its indices counted within `numbering`.
    pub fn select(&self, wanted: &Gpus, numbering: &Numbering) -> Result<GpuSet> {
        let selectors = match wanted {
            Gpus::None => return Ok(GpuSet::new()),
            Gpus::All => return Ok(self.gpus.clone()),
            Gpus::List(selectors) => selectors,
        };
        let mut selected = GpuSet::new();
        for selector in selectors {
            let found = numbering.find(selector)?;
            let allowed = !found.is_empty() && found.iter().all(|gpu| self.gpus.contains(gpu));
            if !allowed {
                bail!("there is no GPU {selector} to give: {}", self.describe(numbering));
            }
            selected.extend(found);
        }
        Ok(selected)
    }

    fn describe(&self, numbering: &Numbering) -> String {
        let holds = match self.holder {
            Holder::Host => "this caller can open",
            Holder::Job => "this job holds",
            Holder::Pod => "by the kubelet's record, this container holds",
        };
        let held = numbering.labels().filter(|(gpu, _)| self.gpus.contains(gpu));
        let indices = words::join(held.map(|(_, label)| label), ",");
        match self.gpus.len() {
            0 => format!("{holds} none"),
            1 => format!("{holds} 1 GPU ({indices}); ask for that one, or for \"all\""),
            count => {
                format!("{holds} {count} GPUs ({indices}); ask for some of them, or for \"all\"")
            }
        }
    }
}
