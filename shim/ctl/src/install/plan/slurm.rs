//! Slurm: the commands in `oci.conf` that run `srun --container` jobs.

use anyhow::Result;

use super::common::{Options, Plan};
use crate::install::block;
use crate::install::change::Change;
use crate::install::service::Launch;
use crate::shell;

/// The container's ID. Slurm expands it to the host name, user, job, step and task.
const ID: &str = "%n.%u.%j.%s.%t";
/// The keys that name a runtime's commands. Slurm ignores their case.
const COMMAND_KEYS: [&str; 6] =
    ["runtimecreate", "runtimestart", "runtimerun", "runtimequery", "runtimekill", "runtimedelete"];

/// Plans the change to an `oci.conf` that contains `oci_conf`.
pub fn plan(options: &Options, oci_conf: &str, launch: &Launch) -> Result<Plan> {
    shell::ensure_plain(options.program)?;
    let mut text = String::new();
    let mut is_continued = false;
    for line in block::remove(oci_conf).lines() {
        if is_continued || is_for_another_runtime(line) {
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
    let mut notes = vec!["Use it with: srun --gpus-per-task=1 --container BUNDLE COMMAND".into()];
    if let Some(flag) = launch.flag(&["conf-server"]) {
        notes.push(format!(
            "slurmd is started with {flag}, and takes its oci.conf from there. Copy this file \
             beside that host's slurm.conf, and run `scontrol reconfigure`."
        ));
    }
    Ok(Plan { changes: vec![change], notes })
}

/// With `IgnoreFileConfigJson`, which Slurm's examples for Singularity and enroot set, Slurm does
/// not put the job's command and variables in the bundle.
fn is_for_another_runtime(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let Some((key, value)) = line.split_once('=') else { return false };
    let is_true = value.trim_start_matches([' ', '\t', '"']).starts_with(['t', 'y', 'u', '1']);
    COMMAND_KEYS.contains(&key.trim()) || (key.trim() == "ignorefileconfigjson" && is_true)
}
