//! Everything that is known about a container's start before the host is probed.

use std::collections::{BTreeMap, BTreeSet};

use gpushim_config::Config;

use crate::caller::Caller;
use crate::container::{Container, kubernetes};
use crate::scheduler::{Job, Lineage, Scheduler};
use crate::vendor::Vendor;

pub struct Start<'a> {
    pub container: &'a Container,
    pub caller: &'a Caller,
    pub config: &'a Config,
    /// The scheduler's job that the container belongs to. A pod never belongs to one.
    pub job: Option<Job>,
    /// A job that only the container's environment describes. An image that was committed inside a job
    /// keeps that job's variables, so this one gives no GPU.
    pub foreign_job: Option<Job>,
    /// The scheduler in whose job the caller runs, where Podman has hidden that job's variables.
    pub hidden_job: Option<&'static Scheduler>,
    /// The keys of the bundle's annotations that the engine has copied from the image.
    pub image_annotations: BTreeSet<String>,
    /// The vendors whose GPUs the container's environment may ask for, and that the host lacks.
    pub absent_vendors: Vec<Vendor>,
}

impl<'a> Start<'a> {
    /// Takes no job from the bundle: `confirm_job` does that.
    pub fn new(container: &'a Container, caller: &'a Caller, config: &'a Config) -> Self {
        let (mut job, mut foreign_job) = (None, None);
        if !kubernetes::is_pod(&container.bundle) {
            job = Job::parse(&caller.env);
            foreign_job = Job::parse(&container.bundle.process.env)
                .filter(|in_bundle| caller.env.get(in_bundle.variable) != Some(&in_bundle.id));
        }
        Self {
            container,
            caller,
            config,
            job,
            foreign_job,
            hidden_job: None,
            image_annotations: BTreeSet::new(),
            absent_vendors: Vec::new(),
        }
    }

    /// Whether the caller may be in a job although its environment has none. Under Slurm's `oci.conf`
    /// the caller has slurmd's environment, and the bundle has the job's.
    pub fn needs_lineage(&self) -> bool {
        self.job.is_none() && (self.foreign_job.is_some() || self.caller.is_old_podman())
    }

    /// Takes the job in the container's environment for the container's, if the caller runs inside it.
    pub fn confirm_job(&mut self, lineage: &Lineage) {
        let mut jobs = Job::all_in(&self.container.bundle.process.env);
        if self.foreign_job.is_some()
            && let Some(job) = jobs.find(|job| lineage.is_in_job(job.scheduler, &job.id))
        {
            (self.job, self.foreign_job) = (Some(job), None);
        } else if self.caller.is_old_podman() {
            self.hidden_job = lineage.scheduler();
        }
    }

    /// The job in the container's environment, where there is no other.
    pub fn unconfirmed_job(&self) -> Option<&Job> {
        self.foreign_job.as_ref().filter(|_| self.job.is_none())
    }

    /// Stops trusting the bundle's annotations that the image's manifest has too.
    pub fn distrust(&mut self, manifest_annotations: &BTreeMap<String, String>) {
        for (key, value) in manifest_annotations {
            if self.container.bundle.annotations.get(key) == Some(value) {
                self.image_annotations.insert(key.clone());
            }
        }
    }

    /// The bundle's annotations, without those that come from the image.
    pub fn annotations(&self) -> impl Iterator<Item = (&'a String, &'a String)> {
        let all = self.container.bundle.annotations.iter();
        all.filter(|(key, _)| !self.image_annotations.contains(*key))
    }

    /// Whether a line on standard error reaches the container's user. Most engines drop it if the
    /// container has a terminal, and Pyxis shows a hook's output only if the hook fails.
    pub fn shows_warnings(&self) -> bool {
        !self.container.bundle.process.terminal && !self.caller.builds_for_every_task()
    }

    /// Whether the container's user and group IDs differ from the host's.
    pub fn is_remapped(&self) -> bool {
        self.caller.in_user_namespace || self.container.has_user_namespace()
    }
}
