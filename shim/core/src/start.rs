//! Everything that is known about a container's start before the host is probed.

use gpushim_config::Config;

use crate::caller::Caller;
use crate::container::{Container, kubernetes};
use crate::scheduler::Job;

pub struct Start<'a> {
    pub container: &'a Container,
    pub caller: &'a Caller,
    pub config: &'a Config,
    /// The scheduler's job that the container belongs to. A pod never belongs to one.
    pub job: Option<Job>,
}

impl<'a> Start<'a> {
    pub fn new(container: &'a Container, caller: &'a Caller, config: &'a Config) -> Self {
        let job = if kubernetes::is_pod(&container.bundle) {
            None
        } else {
            // Under Slurm's `oci.conf` the caller has slurmd's environment, and the bundle has the job's.
            Job::parse(&caller.env).or_else(|| Job::parse(&container.bundle.process.env))
        };
        Self { container, caller, config, job }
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
