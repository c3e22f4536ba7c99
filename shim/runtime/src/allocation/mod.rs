//! Who may have what. A request is a wish: these bound it.

pub mod job;
pub mod pod;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use gpushim_config::{GpuSelector, Gpus, words};

use self::job::Job;
use crate::container::Container;
use crate::node::Inventory;
use crate::node::nvidia::Gpu;

/// GPUs, as places in `Inventory::gpus`, and so in PCI order.
pub type GpuSet = BTreeSet<usize>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    /// An engine or a user, with whatever GPUs it can open.
    Host,
    Job,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    pub holder: Holder,
    /// The GPUs that may be own GPUs.
    pub gpus: GpuSet,
    /// The GPUs that may be peers.
    pub reach: GpuSet,
}

impl Allocation {
    pub fn of(container: &Container, inventory: &Inventory) -> Result<Self> {
        let reach: GpuSet = (0..inventory.gpus.len()).collect();
        Ok(match Job::of(container) {
            None => Self { holder: Holder::Host, gpus: reach.clone(), reach },
            Some(job) => {
                let gpus = job.gpus(&inventory.gpus)?.into_iter().collect();
                Self { holder: Holder::Job, gpus, reach }
            }
        })
    }

    /// The GPUs that `wanted` names, with its indices counted within `numbering`.
    pub fn select(&self, wanted: &Gpus, numbering: &GpuSet, all: &[Gpu]) -> Result<GpuSet> {
        let selectors = match wanted {
            Gpus::None => return Ok(GpuSet::new()),
            Gpus::All => return Ok(self.gpus.clone()),
            Gpus::List(selectors) => selectors,
        };
        let mut selected = GpuSet::new();
        for selector in selectors {
            let found = find(selector, numbering, all)?;
            let allowed = !found.is_empty() && found.iter().all(|gpu| self.gpus.contains(gpu));
            if !allowed {
                bail!("there is no GPU {selector} to give: {}", self.describe(numbering));
            }
            selected.extend(found);
        }
        Ok(selected)
    }

    fn describe(&self, numbering: &GpuSet) -> String {
        let holds = match self.holder {
            Holder::Host => "this caller can open",
            Holder::Job => "this job holds",
        };
        let indices = numbering.iter().enumerate().filter(|(_, gpu)| self.gpus.contains(gpu));
        let indices = words::join(indices.map(|(index, _)| index), ",");
        match self.gpus.len() {
            0 => format!("{holds} none"),
            1 => format!("{holds} 1 GPU ({indices}); ask for that one, or for \"all\""),
            count => {
                format!("{holds} {count} GPUs ({indices}); ask for some of them, or for \"all\"")
            }
        }
    }
}

/// The GPUs in `numbering` that `selector` names: none, if any part of it is not there.
fn find(selector: &GpuSelector, numbering: &GpuSet, all: &[Gpu]) -> Result<Vec<usize>> {
    let gpus = numbering.iter().copied();
    Ok(match selector {
        GpuSelector::Indices(_, last) if *last >= numbering.len() => Vec::new(),
        GpuSelector::Indices(first, last) => gpus.take(last + 1).skip(*first).collect(),
        GpuSelector::Pci(address) => gpus.filter(|gpu| all[*gpu].facts.pci == *address).collect(),
        GpuSelector::UuidPrefix(prefix) => {
            let found: Vec<_> =
                gpus.filter(|gpu| uuid_starts_with(&all[*gpu].facts.uuid, prefix)).collect();
            ensure!(
                found.len() < 2,
                "{} UUIDs start with {selector}; give more of it",
                found.len()
            );
            found
        }
    })
}

/// `prefix` is a `GpuSelector::UuidPrefix`.
pub fn uuid_starts_with(uuid: &str, prefix: &str) -> bool {
    uuid.to_ascii_lowercase().trim_start_matches("gpu-").starts_with(prefix)
}
