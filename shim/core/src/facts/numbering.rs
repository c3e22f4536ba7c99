//! The numbers by which users name GPUs. The same GPU has one number on the host, another within a
//! job, and a third for the compute library.

use anyhow::{Result, ensure};
use gpushim_config::GpuSelector;

use super::gpu::{Gpu, uuid_starts_with};
use crate::wire::inventory::GpuInfo;

/// A numbering of some of the GPUs in `all`. Results are indices into `all`.
pub struct Numbering<'a> {
    /// What each number names: one GPU, or all the MIG devices of one GPU.
    by_number: Vec<Vec<usize>>,
    all: &'a [Gpu],
}

impl<'a> Numbering<'a> {
    /// Numbers `gpus` from 0, in the order given.
    pub fn of(gpus: impl IntoIterator<Item = usize>, all: &'a [Gpu]) -> Self {
        let gpus: Vec<usize> = gpus.into_iter().collect();
        let share_a_card = |a: &usize, b: &usize| {
            all[*a].info.mig.is_some() && all[*a].info.pci == all[*b].info.pci
        };
        Self { by_number: gpus.chunk_by(share_a_card).map(Vec::from).collect(), all }
    }

    /// The numbering of `nvidia-smi` and `amd-smi`.
    pub fn of_host(all: &'a [Gpu]) -> Self {
        Self::of(0..all.len(), all)
    }

    /// Each GPU with its label in this numbering: `2`, or `2:0` for a MIG device.
    pub fn labels(&self) -> impl Iterator<Item = (usize, String)> {
        self.by_number.iter().enumerate().flat_map(move |(number, gpus)| {
            gpus.iter().enumerate().map(move |(mig, gpu)| match self.all[*gpu].info.mig {
                Some(_) => (*gpu, format!("{number}:{mig}")),
                None => (*gpu, number.to_string()),
            })
        })
    }

    /// The GPUs that `selector` names. A range that runs past the last GPU names none.
    pub fn find(&self, selector: &GpuSelector) -> Result<Vec<usize>> {
        let mig_of = |gpu: usize| self.all[gpu].info.mig.as_ref();
        Ok(match selector {
            GpuSelector::Indices(first, last) => {
                self.by_number.get(*first..=*last).unwrap_or_default().concat()
            }
            GpuSelector::Pci(address) => self.matching(|gpu| gpu.pci == *address),
            GpuSelector::UuidPrefix(prefix) => {
                self.by_uuid(selector, prefix, |gpu| Some(gpu.gpu_uuid()))?
            }
            GpuSelector::Mig(number, mig) => {
                let gpu = self.by_number.get(*number).and_then(|gpus| gpus.get(*mig));
                gpu.into_iter().copied().filter(|gpu| mig_of(*gpu).is_some()).collect()
            }
            GpuSelector::MigUuidPrefix(prefix) => {
                self.by_uuid(selector, prefix, |gpu| gpu.mig.is_some().then_some(&gpu.uuid))?
            }
            GpuSelector::MigInstance { gpu_uuid, gpu_instance, compute_instance } => {
                let mut found = self.by_uuid(selector, gpu_uuid, |gpu| Some(gpu.gpu_uuid()))?;
                found.retain(|gpu| {
                    mig_of(*gpu).is_some_and(|mig| {
                        mig.gpu_instance == *gpu_instance
                            && mig.compute_instance == *compute_instance
                    })
                });
                found
            }
        })
    }

    fn matching(&self, test: impl Fn(&GpuInfo) -> bool) -> Vec<usize> {
        self.by_number.iter().flatten().copied().filter(|gpu| test(&self.all[*gpu].info)).collect()
    }

    /// Fails if `prefix` fits more than one UUID.
    fn by_uuid(
        &self,
        selector: &GpuSelector,
        prefix: &str,
        uuid_of: fn(&GpuInfo) -> Option<&str>,
    ) -> Result<Vec<usize>> {
        let found =
            self.matching(|gpu| uuid_of(gpu).is_some_and(|uuid| uuid_starts_with(uuid, prefix)));
        let mut uuids: Vec<_> = found.iter().map(|gpu| uuid_of(&self.all[*gpu].info)).collect();
        uuids.dedup();
        ensure!(uuids.len() < 2, "{} UUIDs start with {selector}; give more of it", uuids.len());
        Ok(found)
    }
}

/// Each GPU's label in `gpushimctl list`.
pub fn labels(all: &[Gpu]) -> Vec<String> {
    Numbering::of_host(all).labels().map(|(_, label)| label).collect()
}

/// The labels of the GPUs in `all` that `gpu` is linked to.
pub fn linked_to(gpu: &Gpu, all: &[Gpu]) -> Vec<String> {
    let linked =
        labels(all).into_iter().zip(all).filter(|(_, other)| gpu.info.is_linked_to(&other.info));
    linked.map(|(label, _)| label).collect()
}

/// The indices of the `wanted` GPUs, in the order in which the vendor's compute library counts them.
pub fn in_library_order(all: &[Gpu], wanted: impl Fn(&usize) -> bool) -> Vec<usize> {
    let mut gpus: Vec<usize> = (0..all.len()).filter(wanted).collect();
    gpus.sort_by_key(|gpu| all[*gpu].info.order);
    gpus
}
