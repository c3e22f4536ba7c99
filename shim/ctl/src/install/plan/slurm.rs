//! Slurm: the commands in `oci.conf` that run `srun --container` jobs.

use anyhow::Result;

use super::common::{Options, Plan};
use crate::install::block;
use crate::install::change::Change;
use crate::shell;

/// The container's ID. Slurm expands it to the host name, user, job, step and task.
const ID: &str = "%n.%u.%j.%s.%t";
/// The keys that name a runtime's commands. Slurm ignores their case.
const COMMAND_KEYS: [&str; 6] =
    ["runtimecreate", "runtimestart", "runtimerun", "runtimequery", "runtimekill", "runtimedelete"];

/// Plans the change to an `oci.conf` that contains `oci_conf`.
pub fn plan(options: &Options, oci_conf: &str) -> Result<Plan> {
    shell::ensure_plain(options.program)?;
    let mut text = String::new();
    let mut is_continued = false;
    for line in block::remove(oci_conf).lines() {
        let key = line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase();
        if is_continued || COMMAND_KEYS.contains(&key.as_str()) {
            text.push_str(block::DISABLED);
            // A comment does not go on in the next line, as the command did.
            is_continued = line.trim_end().ends_with('\\');
        }
        text.push_str(line);
        text.push('\n');
    }
    // The runtime keeps its state in Slurm's spool directory, %m. A job has no directory in
    // /run/user, and another user could have created one in /tmp.
    let runtime = format!("{} --root=%m/runtime", options.program);
    let lines = format!(
        "RunTimeRun=\"{runtime} run {ID} -b %b\"\n\
         RunTimeQuery=\"{runtime} state {ID}\"\n\
         RunTimeKill=\"{runtime} kill -a {ID}\"\n\
         RunTimeDelete=\"{runtime} delete --force {ID}\"\n"
    );
    let change = Change::Block { path: options.config.into(), text, lines };
    let usage = "Use it with: srun --gpus-per-task=1 --container BUNDLE COMMAND".into();
    Ok(Plan { changes: vec![change], notes: vec![usage] })
}
