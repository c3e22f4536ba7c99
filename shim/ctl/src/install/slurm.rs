use std::env;
use std::path::PathBuf;

use anyhow::Result;

use super::change::Change;
use super::{Setup, block, shell_word};

/// The node, the user, the job, the step and the task.
const ID: &str = "%n.%u.%j.%s.%t";
const COMMANDS: [&str; 6] =
    ["runtimecreate", "runtimestart", "runtimerun", "runtimequery", "runtimekill", "runtimedelete"];

/// Beside `slurm.conf`.
pub fn oci_conf() -> PathBuf {
    env::var_os("SLURM_CONF")
        .map_or("/etc/slurm/slurm.conf".into(), PathBuf::from)
        .with_file_name("oci.conf")
}

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let mut text = String::new();
    for line in setup.text()?.lines() {
        let key = line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase();
        let replaced = if COMMANDS.contains(&&*key) { block::REPLACED } else { "" };
        text += &format!("{replaced}{line}\n");
    }
    // A compute node makes no /run/user folder for a job, and a folder in /tmp could be anyone's.
    let runtime = format!("{} --root=%m/runtime", shell_word(setup.program)?);
    let lines = format!(
        "RunTimeRun=\"{runtime} run {ID} -b %b\"\nRunTimeQuery=\"{runtime} state {ID}\"\n\
         RunTimeKill=\"{runtime} kill -a {ID}\"\nRunTimeDelete=\"{runtime} delete --force {ID}\"\n"
    );
    let usage = "Use it with: srun --gpus-per-task=1 --container BUNDLE COMMAND".into();
    Ok((vec![Change::Block(setup.config.into(), text, lines)], vec![usage]))
}
