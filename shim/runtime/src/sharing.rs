//! Taking the lock of a bundle that other starts may share.

use std::path::{Path, absolute};
use std::time::Duration;

use anyhow::Result;
use gpushim_config::Config;
use gpushim_core::container::engine;
use gpushim_host::bundle_lock::{BundleLock, ClaimRule};
use gpushim_host::runtime_state::RuntimeState;
use gpushim_host::system::process;

use crate::command_line::{CommandLine, Verb};

/// How long a runtime may take to create its container while another start waits to edit the bundle.
const CREATE_TIMEOUT: Duration = Duration::from_secs(20);

/// `file` is the `config.json` of the bundle in `dir`.
pub fn lock_bundle(dir: &Path, file: &Path, config: &Config) -> Result<BundleLock> {
    if engine::made_bundle(&absolute(dir)?) {
        return Ok(BundleLock::default());
    }
    // In its turn, a start may run a discovery and then wait for an earlier start.
    let timeout = Duration::from_secs(config.discovery_timeout).saturating_add(2 * CREATE_TIMEOUT);
    let rule = ClaimRule { has_created_its_container, timeout: CREATE_TIMEOUT };
    BundleLock::take(file, timeout, Some(rule))
}

/// `run` in the foreground keeps its claim until the container stops, long after it has read the bundle.
fn has_created_its_container(pid: u32) -> bool {
    let args = process::arguments(pid);
    // If the runtime is a script, its interpreter comes first.
    (0..args.len().min(3)).map(|skipped| CommandLine::parse(&args[skipped..])).any(|line| {
        let (Verb::Create(bundle) | Verb::Restore { target: bundle, .. }) = &line.verb else {
            return false;
        };
        RuntimeState::find(bundle.id, line.root, None).is_some_and(|state| state.is_created())
    })
}
