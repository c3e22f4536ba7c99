//! Telling from its cgroups and its ancestors whether a process runs in a scheduler's job.

use gpushim_cdi::bundle::Env;

use super::job::Job;
use super::table::{JobCgroup, SCHEDULERS, Scheduler};

/// Where the caller runs. Unlike a container's variables, none of this can come from an image.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// The path of the caller's cgroup in each hierarchy.
    pub cgroups: Vec<String>,
    /// The nearest comes first, and a scheduler's daemon comes last. Podman counts as the parent of
    /// conmon, which detaches from it.
    pub ancestors: Vec<Ancestor>,
}

#[derive(Clone, Debug, Default)]
pub struct Ancestor {
    /// The command's name.
    pub name: String,
    /// The command line, if this is a scheduler's daemon.
    pub title: Option<String>,
    /// The environment that it was started with, if that was read.
    pub env: Option<Env>,
}

impl Ancestor {
    /// Whether this is a program that runs another with a new environment.
    pub fn resets_environment(&self) -> bool {
        ["sudo", "su", "doas", "runuser"].contains(&&*self.name)
    }

    /// The scheduler whose daemon this is.
    pub fn scheduler(&self) -> Option<&'static Scheduler> {
        // Debian names Slurm's daemon `slurmstepd-wlm`.
        let is_named = |daemon: &&str| {
            let rest = self.name.strip_prefix(daemon);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        SCHEDULERS.iter().find(|row| row.daemons.iter().any(is_named))
    }
}

impl Lineage {
    /// The scheduler in one of whose jobs the caller runs.
    pub fn scheduler(&self) -> Option<&'static Scheduler> {
        let has_cgroup = |row: &&Scheduler| self.numbers_in_cgroups(row).next().is_some();
        self.ancestors.iter().find_map(Ancestor::scheduler).or(SCHEDULERS.iter().find(has_cgroup))
    }

    /// The nearest environment that describes a job, with that job.
    pub fn inherited_job(&self) -> Option<(&Env, Job)> {
        let mut environments = self.ancestors.iter().filter_map(|ancestor| ancestor.env.as_ref());
        environments.find_map(|env| Some((env, Job::parse(env)?)))
    }

    /// Whether the caller's cgroup or daemon shows that it runs in `job`, which a bundle describes.
    /// `is_slurms_bundle` says that the bundle is where Slurm writes one.
    pub fn confirms(&self, job: &Job, is_slurms_bundle: bool) -> bool {
        let scheduler = job.scheduler;
        let is_its_daemon =
            |ancestor: &&Ancestor| ancestor.scheduler().is_some_and(|s| s.name == scheduler.name);
        let daemon = self.ancestors.iter().find(is_its_daemon);
        let in_title = daemon.and_then(|daemon| {
            daemon.title.as_ref()?.strip_prefix(scheduler.before_id_in_title?).map(leading_number)
        });
        let numbers = self.numbers_in_cgroups(scheduler).chain(in_title);
        let numbers: Vec<_> = numbers.filter(|number| !number.is_empty()).collect();
        // Under `oci.conf` the daemon itself writes the job into the bundle, and no process has the
        // job's variables. The ID of a heterogeneous job differs from the numbers of its parts.
        let is_from_daemon = daemon.is_some()
            && scheduler.own_bundle_variable.is_some()
            && (is_slurms_bundle || numbers.is_empty());
        is_from_daemon || numbers.contains(&leading_number(&job.id))
    }

    /// The job's number in each of the cgroups that is a job's. It is empty where the path has none.
    fn numbers_in_cgroups(&self, scheduler: &Scheduler) -> impl Iterator<Item = &str> {
        let rows = scheduler.cgroups;
        self.cgroups.iter().filter_map(|path| rows.iter().find_map(|row| job_number(path, row)))
    }
}

fn job_number<'a>(path: &'a str, cgroup: &JobCgroup) -> Option<&'a str> {
    let (_, rest) = path.split_once(cgroup.base)?;
    let Some(before_id) = cgroup.before_id else { return Some("") };
    Some(leading_number(rest.split_once(before_id)?.1)).filter(|number| !number.is_empty())
}

/// An ID can go on with a server's name or an array's index, as in `12[3].server`.
fn leading_number(id: &str) -> &str {
    id.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default()
}
