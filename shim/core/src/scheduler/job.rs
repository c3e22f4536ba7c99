//! A scheduler's job, as its variables describe it.

use gpushim_cdi::bundle::Env;
use gpushim_config::words;

use super::table::{ConfigFile, SCHEDULERS, Scheduler};
use crate::vendor::{Vendor, hides_every_gpu};

#[derive(Clone, Debug)]
pub struct Job {
    pub scheduler: &'static Scheduler,
    /// How many GPUs the job or its step has on this host, if the scheduler says.
    pub gpu_count: Option<usize>,
    /// The visibility variables that are set, such as `CUDA_VISIBLE_DEVICES`, with their values.
    visibility: Vec<(&'static str, String)>,
}

impl Job {
    /// Returns `None` if `env` is not a job's environment.
    pub fn parse(env: &Env) -> Option<Self> {
        let scheduler = SCHEDULERS.iter().find(|row| env.get(row.job_id_variable).is_some())?;
        let list_length = |name: &&str| Some(words::split(env.get(name)?).ok()?.len());
        let listed = scheduler.gpu_list_variables.iter().filter_map(list_length);
        let counted = scheduler.gpu_count_variable.and_then(|name| env.get(name)?.parse().ok());
        let visibility = Vendor::all()
            .map(|vendor| vendor.table().visibility_variable)
            .filter_map(|name| Some((name, env.get(name)?.to_owned())));
        Some(Self {
            scheduler,
            gpu_count: listed.chain(counted).max(),
            visibility: visibility.collect(),
        })
    }

    /// The name and value of the variable that lists the job's GPUs. `vendor`'s variable is preferred,
    /// but a scheduler may set another vendor's instead.
    pub fn visibility(&self, vendor: Vendor) -> Option<(&'static str, &str)> {
        let preferred = vendor.table().visibility_variable;
        let found = self.visibility.iter().find(|(name, _)| *name == preferred);
        found.or(self.visibility.first()).map(|(name, value)| (*name, value.as_str()))
    }

    /// Whether a visibility variable names at least one GPU.
    pub fn names_gpus(&self) -> bool {
        self.visibility.iter().any(|(_, value)| !hides_every_gpu(value))
    }

    /// Whether the job has a GPU on this host, which may be another task's.
    pub fn has_gpus_on_host(&self) -> bool {
        self.gpu_count.is_some_and(|count| count > 0)
    }

    /// The scheduler's configuration file, if it must be read. A job with no GPU variables either
    /// was given no GPU or runs on a cluster that does not schedule GPUs, and only that file says
    /// which.
    pub fn config_to_consult(&self) -> Option<&'static ConfigFile> {
        if self.visibility.is_empty() && !self.has_gpus_on_host() {
            self.scheduler.config.as_ref()
        } else {
            None
        }
    }
}
