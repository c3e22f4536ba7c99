//! Batch schedulers, and the job that one of them has started.

mod job;
mod lineage;
mod slurm_conf;
mod table;

pub use self::job::Job;
pub use self::lineage::Lineage;
pub use self::slurm_conf::GpuSettings;
pub use self::table::{ConfigFile, JobCgroup, SCHEDULERS, Scheduler};
