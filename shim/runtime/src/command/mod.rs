//! The `gpushim` program: runc's command line in, and the real runtime's process out.

mod create;
mod exec;
pub mod line;
mod log;
mod runtime;

use std::convert::Infallible;
use std::ffi::{OsString, c_int};
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use gpushim_config::Config;

use self::line::{CommandLine, Verb};
use self::log::Log;
pub use self::log::one_line;
pub use self::runtime::Runtime;
use crate::hook::{self, Hook, enroot, toolkit};
use crate::net::Ledger;
use crate::record::Records;

/// Returns only from a hook, or on failure.
pub fn main(args: &[OsString]) -> c_int {
    let hook = match args {
        [_, flag, argument] if flag == hook::FLAG => Some(Hook::run(argument.as_bytes())),
        [_, flag] if flag == enroot::FLAG => {
            Some(enroot::run().map(|decisions| Log::default().record(&decisions)))
        }
        [name, ..] if toolkit::is_hook(name.as_ref()) => Some(toolkit::stand_in()),
        _ => None,
    };
    if let Some(outcome) = hook {
        return outcome.map_or_else(|error| Log::default().fail_in_hook(&error), |()| 0);
    }
    let line = CommandLine::parse(args);
    let log = Log { path: line.log, json: line.json_log };
    let Err(error) = run(&line, log);
    log.fail(&error)
}

fn run(line: &CommandLine, log: Log) -> Result<Infallible> {
    // Only a container that asks for something depends on more of the file than `runtimes`.
    let (config, config_error) = match Config::load() {
        Ok(config) => (config, None),
        Err(error) => (Config::salvage(), Some(error)),
    };
    let runtime = Runtime::find(line, &config)?;
    match &line.verb {
        Verb::Create(target) => {
            log.record(&create::prepare(target, line, &runtime, &config, config_error)?);
        }
        Verb::Restore(target) => create::check_restore(target, &config)?,
        Verb::Exec { id, process } => exec::prepare(id, process, line)?,
        Verb::Delete { id } => drop(release_pods_links(id, line, &runtime)),
        Verb::Other => {}
    }
    runtime.exec(line)
}

/// A pod's sandbox is never edited, so it has no hook to release the links that its containers
/// attached. What fails here is reclaimed at the next attach.
#[inline(never)]
fn release_pods_links(id: &str, line: &CommandLine, runtime: &Runtime) -> Result<()> {
    let records = Records::under(line.root)?;
    let owner = records.key(id);
    // The runtime may yet refuse to delete a container that is running.
    if !records.has(id)
        && Ledger::has_links_of(&records.state_dir, &owner)
        && runtime.state(id, line.root).is_some_and(|state| state["status"] == "stopped")
    {
        Ledger::open(&records.state_dir)?.release(Some(&owner))?;
    }
    Ok(())
}
