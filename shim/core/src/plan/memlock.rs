//! The limit on locked memory, for a container with an RDMA device.

use anyhow::Result;
use gpushim_cdi::bundle::view::Rlimit;

use super::draft::Draft;
use crate::facts::UNLIMITED_MEMLOCK;

/// Some sites set a share of the host's memory instead of "unlimited", which needs no warning.
const AMPLE_BYTES: u64 = 4 << 30;

pub fn raise(draft: &mut Draft) -> Result<()> {
    if draft.container.bundle.process.rlimits.iter().any(Rlimit::is_memlock) {
        draft.note("memlock", "left as the bundle sets it");
        return Ok(());
    }
    let ceiling = draft.facts.memlock_ceiling()?;
    let (source, advice) = if draft.start.caller.builds_for_every_task() {
        (
            "the limit that Slurm gives each task",
            "raise slurmd's, and run `ulimit -l unlimited` before srun",
        )
    } else {
        draft.plan.memlock = Some(ceiling);
        ("the most that this caller can give", "raise the caller's limit for larger buffers")
    };
    let subject = format!("memlock {} KiB", ceiling >> 10);
    match ceiling {
        UNLIMITED_MEMLOCK => draft.note("memlock unlimited", "RDMA pins the memory that it moves"),
        AMPLE_BYTES.. => draft.note(subject, source),
        _ => {
            draft.warn(subject, format!("RDMA can pin only this much, which is {source}; {advice}"))
        }
    }
    Ok(())
}
