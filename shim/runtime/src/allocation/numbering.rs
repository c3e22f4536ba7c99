//! The indices of a set of GPUs, and finding the GPUs that a selector names.

use anyhow::{Result, ensure};
use gpushim_config::GpuSelector;

use crate::node::gpu::{Gpu, GpuFacts};

/// For each index, the places in `all` that it names: one GPU, or the MIG devices of one.
pub struct Numbering<'a> {
    indices: Vec<Vec<usize>>,
    all: &'a [Gpu],
}

impl<'a> Numbering<'a> {
    /// Counts `gpus` in the order given.
    pub fn of(gpus: impl IntoIterator<Item = usize>, all: &'a [Gpu]) -> Self {
        let gpus: Vec<usize> = gpus.into_iter().collect();
        let siblings = |a: &usize, b: &usize| {
            all[*a].facts.mig.is_some() && all[*a].facts.pci == all[*b].facts.pci
        };
        Self { indices: gpus.chunk_by(siblings).map(Vec::from).collect(), all }
    }

    /// As `nvidia-smi` and `amd-smi` count.
    pub fn of_node(all: &'a [Gpu]) -> Self {
        Self::of(0..all.len(), all)
    }

    /// Each GPU's place, and its name here: `2`, or `2:0` for a MIG device.
    pub fn labels(&self) -> impl Iterator<Item = (usize, String)> {
        self.indices.iter().enumerate().flat_map(move |(index, gpus)| {
            gpus.iter().enumerate().map(move |(mig, gpu)| match self.all[*gpu].facts.mig {
                Some(_) => (*gpu, format!("{index}:{mig}")),
                None => (*gpu, index.to_string()),
            })
        })
    }

    /// The GPUs that `selector` names: none, if any part of it is not there.
    pub fn find(&self, selector: &GpuSelector) -> Result<Vec<usize>> {
        let matching = |test: &dyn Fn(&GpuFacts) -> bool| -> Vec<usize> {
            self.indices
                .iter()
                .flatten()
                .copied()
                .filter(|gpu| test(&self.all[*gpu].facts))
                .collect()
        };
        let by_uuid = |prefix: &str, uuid_of: fn(&GpuFacts) -> Option<&str>| {
            let found =
                matching(&|gpu| uuid_of(gpu).is_some_and(|uuid| uuid_starts_with(uuid, prefix)));
            let uuids =
                found.chunk_by(|a, b| uuid_of(&self.all[*a].facts) == uuid_of(&self.all[*b].facts));
            let count = uuids.count();
            ensure!(count < 2, "{count} UUIDs start with {selector}; give more of it");
            Ok(found)
        };
        Ok(match selector {
            GpuSelector::Indices(first, last) => {
                self.indices.get(*first..=*last).unwrap_or_default().concat()
            }
            GpuSelector::Pci(address) => matching(&|gpu| gpu.pci == *address),
            GpuSelector::UuidPrefix(prefix) => by_uuid(prefix, |gpu| Some(gpu.gpu_uuid()))?,
            GpuSelector::Mig(index, mig) => {
                let gpu = self.indices.get(*index).and_then(|gpus| gpus.get(*mig));
                gpu.into_iter().copied().filter(|gpu| self.all[*gpu].facts.mig.is_some()).collect()
            }
            GpuSelector::MigUuidPrefix(prefix) => {
                by_uuid(prefix, |gpu| gpu.mig.as_ref().map(|_| &*gpu.uuid))?
            }
            GpuSelector::MigInstance { gpu_uuid, gpu_instance, compute_instance } => {
                let mut found = by_uuid(gpu_uuid, |gpu| Some(gpu.gpu_uuid()))?;
                found.retain(|gpu| {
                    let mig = self.all[*gpu].facts.mig.as_ref();
                    mig.is_some_and(|m| {
                        (m.gpu_instance, m.compute_instance) == (*gpu_instance, *compute_instance)
                    })
                });
                found
            }
        })
    }
}

/// Each GPU's index in `gpushimctl list`.
pub fn labels(all: &[Gpu]) -> Vec<String> {
    Numbering::of_node(all).labels().map(|(_, label)| label).collect()
}

/// The labels of those of `all` that `gpu` is linked to.
pub fn linked_to(gpu: &Gpu, all: &[Gpu]) -> Vec<String> {
    let linked =
        labels(all).into_iter().zip(all).filter(|(_, other)| gpu.facts.is_linked_to(&other.facts));
    linked.map(|(label, _)| label).collect()
}

/// The places of those GPUs that are `wanted`, as the vendor's compute library counts them.
pub fn in_library_order(all: &[Gpu], wanted: impl Fn(&usize) -> bool) -> Vec<usize> {
    let mut gpus: Vec<usize> = (0..all.len()).filter(wanted).collect();
    gpus.sort_by_key(|gpu| all[*gpu].facts.order);
    gpus
}

/// `prefix` is a selector's, which lacks the `GPU-` or `MIG-`.
pub fn uuid_starts_with(uuid: &str, prefix: &str) -> bool {
    let digits = uuid.split_once('-').map_or(uuid, |(_, digits)| digits);
    digits.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}
