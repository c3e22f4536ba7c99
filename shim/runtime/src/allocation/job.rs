//! A Slurm or Flux job, which names its GPUs in `CUDA_VISIBLE_DEVICES` or `ROCR_VISIBLE_DEVICES`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::bundle::Env;
use gpushim_config::words;

use super::numbering::{Numbering, in_library_order};
use crate::container::Container;
use crate::container::pod;
use crate::node::Inventory;
use crate::node::gpu::Vendor;

/// The second is where slurmd keeps a configuration that it fetches.
const SLURM_FILES: [&str; 2] = ["/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"];

pub struct Job<'a> {
    env: &'a Env,
}

impl<'a> Job<'a> {
    /// Slurm's own containers start us with slurmd's environment; the job's is in the bundle.
    pub fn of(container: &'a Container) -> Option<Self> {
        [&container.caller_env, &container.bundle.process.env]
            .into_iter()
            .find(|env| is_in(env))
            .filter(|_| !pod::is_pod(&container.bundle))
            .map(|env| Self { env })
    }

    /// How many GPUs Slurm has given the job or its step on this node.
    pub fn count_on_node(&self) -> Option<usize> {
        let listed = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"]
            .map(|name| Some(words::split(self.env.get(name)?).ok()?.len()));
        let counted = self.env.get("SLURM_GPUS_ON_NODE").and_then(|count| count.parse().ok());
        listed.into_iter().chain([counted]).flatten().max()
    }

    /// Slurm sets no variable for a job without GPUs, and nor does it on a cluster that leaves GPUs
    /// to whoever holds the node. Its configuration tells the two apart.
    pub(super) fn was_given_none(&self, container: &Container) -> bool {
        let schedules_gpus = || {
            // Not the bundle's value: an image must not choose a file for root to read.
            let files = container.caller_env.get("SLURM_CONF").into_iter().chain(SLURM_FILES);
            files.into_iter().find_map(|file| lists_gpus(file.as_ref(), 0)).unwrap_or(false)
        };
        self.env.get("SLURM_JOB_ID").is_some()
            && self.visible(Vendor::Nvidia).is_none()
            && self.count_on_node().unwrap_or(0) == 0
            && schedules_gpus()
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
        let open = in_library_order(all, |_| true);
        let (name, value) = match self.visible(inventory.vendor) {
            Some((_, value)) if names_no_gpu(value) || all.is_empty() => return Ok(Vec::new()),
            Some(variable) => variable,
            None => return Ok(open),
        };
        let numbering = Numbering::of(open, all);
        let parse = || {
            let mut gpus = Vec::new();
            for word in words::split(value)? {
                let selector = word.parse()?;
                inventory.check_countable(&selector)?;
                let found = numbering.find(&selector)?;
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

/// Whether a `slurm.conf`, or a file that it includes, has GPUs among its `GresTypes`. `None` if it
/// cannot be read.
fn lists_gpus(file: &Path, depth: u32) -> Option<bool> {
    const MAX_DEPTH: u32 = 4;
    Some(String::from_utf8_lossy(&fs::read(file).ok()?).lines().any(|line| {
        let setting = line.split('#').next().unwrap_or_default();
        let words = setting.split(|c: char| c.is_whitespace() || "=,\"".contains(c));
        let mut words = words.filter(|word| !word.is_empty());
        match &*words.next().unwrap_or_default().to_ascii_lowercase() {
            "grestypes" => words.any(|kind| kind.eq_ignore_ascii_case("gpu")),
            "include" if depth < MAX_DEPTH => words.next().is_some_and(|name| {
                lists_gpus(&file.with_file_name("").join(name), depth + 1) == Some(true)
            }),
            _ => false,
        }
    }))
}

pub fn is_in(env: &Env) -> bool {
    ["SLURM_JOB_ID", "FLUX_JOB_ID"].iter().any(|id| env.get(id).is_some())
}

/// The ways in which schedulers and users hide every GPU from CUDA.
pub fn names_no_gpu(value: &str) -> bool {
    ["", "-1", "none", "nodevfiles"].contains(&&*value.trim().to_ascii_lowercase())
}
