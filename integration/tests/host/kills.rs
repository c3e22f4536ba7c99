//! Killing a program at each of its steps in turn.

use crate::support::*;

const TRACE: &str = "/run/trace";
/// The system calls that put a finished file in its place, in strace's syntax.
pub const RENAMES: &str = "/^(rename|link)";

/// Calls `attempt` for each of `counts`, with the words of a wrapper that kills a program as it
/// makes one of `calls` for that many times. Stops after the first attempt that is not killed.
pub fn kill_at_each(
    calls: &str,
    counts: impl Iterator<Item = usize>,
    mut attempt: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    for (kills, count) in counts.enumerate() {
        write(TRACE, "")?;
        attempt(&format!(
            "/usr/bin/strace -f -o {TRACE} -e trace={calls} -e inject={calls}:signal=KILL:when={count}"
        ))?;
        if !fs::read_to_string(TRACE)?.contains("killed by SIGKILL") {
            assert!(kills > 0, "no run was killed at {calls}");
            break;
        }
    }
    Ok(())
}
