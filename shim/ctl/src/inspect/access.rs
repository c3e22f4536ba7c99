//! Which of the host's devices a container can open.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use gpushim_cdi::DeviceNode;
use gpushim_host::log::PassOver;
use gpushim_host::system::device_node::can_read;
use gpushim_host::system::{programs, subprocess};
use nix::sys::stat::{fstat, makedev};

use super::cgroup::device_cgroup;
use super::process::{Process, cgroups_of};
use crate::output;

/// The hidden `gpushimctl` command that runs `probe`.
pub const PROBE_COMMAND: &str = "probe-nodes";
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns those of the host's device `nodes` that the container has and its cgroup allows.
pub fn openable<'a>(
    process: &Process,
    nodes: impl Iterator<Item = &'a DeviceNode>,
) -> Result<Vec<&'a DeviceNode>> {
    let mut present: Vec<_> = nodes.filter(|node| has_node(process, node)).collect();
    // gpushim adds a cgroup rule with each device node, so its containers need no probe.
    if process.state.is_some() || present.is_empty() {
        return Ok(present);
    }
    // Any other process, such as a Slurm task, may see every device node and be allowed only one.
    // Only a member of its cgroup can find out which, so a child process joins the cgroup.
    let Some(cgroup) = device_cgroup(&cgroups_of(process.pid)) else { return Ok(present) };
    let mut command = Command::new(programs::current_program()?);
    command.arg(PROBE_COMMAND).arg(cgroup).args(present.iter().map(|node| node.on_host()));
    let output = subprocess::run(&mut command, &[], PROBE_TIMEOUT)?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let allowed: Option<Vec<PathBuf>> = serde_json::from_slice(&output.stdout)
        .pass_over(format_args!("cannot probe the device cgroup ({})", stderr.trim()));
    if let Some(allowed) = allowed {
        present.retain(|node| allowed.iter().any(|path| path == node.on_host()));
    }
    Ok(present)
}

fn has_node(process: &Process, node: &DeviceNode) -> bool {
    let number = makedev(node.major.cast_unsigned(), node.minor.cast_unsigned());
    process.root.find(&node.path).and_then(fstat).is_ok_and(|stat| stat.st_rdev == number)
}

/// Joins `cgroup`, and prints those of the device `nodes` that it allows.
pub fn probe(cgroup: &Path, nodes: &[PathBuf]) -> Result<()> {
    // Writing PID 0 moves the writer itself.
    OpenOptions::new().write(true).open(cgroup.join("cgroup.procs"))?.write_all(b"0")?;
    output::json(&nodes.iter().filter(|node| can_read(node)).collect::<Vec<_>>())
}
