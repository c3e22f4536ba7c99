//! Checks that the MPS control daemon runs, on a host that is meant to have one.

use gpushim_config::{Config, MpsDaemon};
use gpushim_host::probe::nvidia::{mps, procfs};

use super::finding::Finding;
use crate::shell;

pub fn check(config: &Config) -> Option<Finding> {
    let dir = &config.mps.pipe_dir;
    let socket = dir.join("control");
    if mps::listens(&socket) {
        return Some(Finding::ok("mps", format!("a daemon listens in {}", dir.display())));
    }
    // A daemon is expected if MPS is configured, or if one has left its socket behind.
    let is_expected = config.mps != MpsDaemon::default() || socket.exists();
    if !is_expected || !procfs::is_loaded() {
        return None;
    }
    let fix =
        format!("sudo CUDA_MPS_PIPE_DIRECTORY={} nvidia-cuda-mps-control -d", shell::quote(dir));
    Some(Finding::fault("mps", format!("no daemon listens in {}", dir.display()), fix))
}
