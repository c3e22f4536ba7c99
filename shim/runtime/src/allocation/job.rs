//! A Slurm or Flux job, which names its GPUs in `CUDA_VISIBLE_DEVICES` or `ROCR_VISIBLE_DEVICES`.

use anyhow::{Context, Result, ensure};
use gpushim_cdi::bundle::Env;
use gpushim_config::words;

use super::numbering::Numbering;
use crate::container::Container;
use crate::node::Inventory;
use crate::node::gpu::Vendor;

pub struct Job<'a> {
    env: &'a Env,
}

impl<'a> Job<'a> {
    /// Slurm's own containers start us with slurmd's environment; the job's is in the bundle.
    pub fn of(container: &'a Container) -> Option<Self> {
        [&container.caller_env, &container.bundle.process.env]
            .into_iter()
            .find(|env| ["SLURM_JOB_ID", "FLUX_JOB_ID"].iter().any(|id| env.get(id).is_some()))
            .map(|env| Self { env })
    }

    /// The variable that names its GPUs, and the value. A scheduler may set either, whatever the
    /// vendor. With neither, the confining is left to the job's device cgroup.
    pub fn visible(&self, vendor: Vendor) -> Option<(&'static str, &'a str)> {
        let mut names = [vendor].into_iter().chain(Vendor::ALL).map(Vendor::visible_devices);
        names.find_map(|name| Some((name, self.env.get(name)?)))
    }

    pub fn has_gpus(&self) -> bool {
        let names_some =
            |vendor| self.visible(vendor).is_some_and(|(_, value)| !names_no_gpu(value));
        Vendor::ALL.into_iter().any(names_some)
    }

    /// The job's GPUs among those that the caller can open, in the job's own order.
    pub fn gpus(&self, inventory: &Inventory) -> Result<Vec<usize>> {
        let all = &inventory.gpus;
        let mut open: Vec<usize> = (0..all.len()).collect();
        open.sort_by_key(|gpu| all[*gpu].facts.order);
        let (name, value) = match self.visible(inventory.vendor) {
            Some((_, value)) if names_no_gpu(value) || all.is_empty() => return Ok(Vec::new()),
            Some(variable) => variable,
            None => return Ok(open),
        };
        let numbering = Numbering::of(open, all);
        let parse = || {
            let mut gpus = Vec::new();
            for word in words::split(value)? {
                let found = numbering.find(&word.parse()?)?;
                ensure!(
                    !found.is_empty(),
                    "{word} is not one of the {} GPUs that it can open",
                    all.len()
                );
                gpus.extend(found);
            }
            Ok(gpus)
        };
        parse().with_context(|| format!("the job's {name}={value}"))
    }
}

/// The ways in which schedulers and users hide every GPU from CUDA.
pub fn names_no_gpu(value: &str) -> bool {
    ["", "-1", "none", "nodevfiles"].contains(&&*value.trim().to_ascii_lowercase())
}
