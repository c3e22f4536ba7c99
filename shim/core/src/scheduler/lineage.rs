//! Telling from its cgroups and its ancestors whether a process runs in a scheduler's job.

use super::table::{JobCgroup, SCHEDULERS, Scheduler};

/// Where the caller runs. Unlike a container's variables, none of this can come from an image.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// The path of the caller's cgroup in each hierarchy.
    pub cgroups: Vec<String>,
    /// The command names of its ancestors.
    pub ancestors: Vec<String>,
}

impl Lineage {
    /// Whether the caller runs in the job `id` of `scheduler`, as far as the lineage names the job.
    pub fn is_in_job(&self, scheduler: &Scheduler, id: &str) -> bool {
        let id = leading_number(id);
        self.descends_from(scheduler)
            || self.job_numbers(scheduler).any(|n| n.is_empty() || id.is_empty() || n == id)
    }

    /// The scheduler in one of whose jobs the caller runs.
    pub fn scheduler(&self) -> Option<&'static Scheduler> {
        SCHEDULERS.iter().find(|row| self.is_in_job(row, ""))
    }

    fn descends_from(&self, scheduler: &Scheduler) -> bool {
        // Debian names Slurm's daemon `slurmstepd-wlm`.
        let is_named = |daemon: &str, name: &str| {
            name.strip_prefix(daemon).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        let is_daemon = |name: &String| scheduler.daemons.iter().any(|d| is_named(d, name));
        self.ancestors.iter().any(is_daemon)
    }

    /// The job's number in each of the cgroups that is a job's. It is empty where the path has none.
    fn job_numbers(&self, scheduler: &Scheduler) -> impl Iterator<Item = &str> {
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
