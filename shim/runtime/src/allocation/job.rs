//! A Slurm or Flux job, which names its GPUs in `CUDA_VISIBLE_DEVICES`.

use anyhow::{Context, Result, ensure};
use gpushim_config::words;

use super::{GpuSet, find};
use crate::container::Container;
use crate::node::nvidia::{Gpu, VISIBLE_DEVICES};

pub struct Job<'a> {
    /// `None` leaves the confining to the job's device cgroup.
    pub visible: Option<&'a str>,
}

impl<'a> Job<'a> {
    /// Slurm's own containers start us with slurmd's environment; the job's is in the bundle.
    pub fn of(container: &'a Container) -> Option<Self> {
        [&container.caller_env, &container.bundle.process.env]
            .into_iter()
            .find(|env| ["SLURM_JOB_ID", "FLUX_JOB_ID"].iter().any(|id| env.get(id).is_some()))
            .map(|env| Self { visible: env.get(VISIBLE_DEVICES) })
    }

    pub fn has_gpus(&self) -> bool {
        self.visible.is_some_and(|value| !names_no_gpu(value))
    }

    /// The job's GPUs among those that the caller can open, in the job's own order.
    pub fn gpus(&self, all: &[Gpu]) -> Result<Vec<usize>> {
        let numbering: GpuSet = (0..all.len()).collect();
        let value = match self.visible {
            Some(value) if names_no_gpu(value) || all.is_empty() => return Ok(Vec::new()),
            Some(value) => value,
            None => return Ok(numbering.into_iter().collect()),
        };
        let parse = || {
            let mut gpus = Vec::new();
            for word in words::split(value)? {
                let found = find(&word.parse()?, &numbering, all)?;
                ensure!(
                    !found.is_empty(),
                    "{word} is not one of the {} GPUs that it can open",
                    all.len()
                );
                gpus.extend(found);
            }
            Ok(gpus)
        };
        parse().with_context(|| format!("the job's {VISIBLE_DEVICES}={value}"))
    }
}

/// The ways in which schedulers and users hide every GPU from CUDA.
pub fn names_no_gpu(value: &str) -> bool {
    ["", "-1", "none", "nodevfiles"].contains(&&*value.trim().to_ascii_lowercase())
}
