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
use self::runtime::Runtime;
use crate::hook::{self, Hook, toolkit};

/// Returns only from a hook, or on failure.
pub fn main(args: &[OsString]) -> c_int {
    let hook = match args {
        [_, flag, argument] if flag == hook::FLAG => Some(Hook::run(argument.as_bytes())),
        [name, ..] if toolkit::is_hook(name.as_ref()) => Some(toolkit::stand_in()),
        _ => None,
    };
    if let Some(outcome) = hook {
        return outcome.map_or_else(|error| Log::default().fail(&error), |()| 0);
    }
    let line = CommandLine::parse(args);
    let log = Log::new(&line);
    let Err(error) = run(&line, &log);
    log.fail(&error)
}

fn run(line: &CommandLine, log: &Log) -> Result<Infallible> {
    // Only a container that asks for something depends on more of the file than `runtimes`.
    let (config, config_error) = match Config::load() {
        Ok(config) => (config, None),
        Err(error) => (Config::salvage(), Some(error)),
    };
    let runtime = Runtime::find(line, &config)?;
    match &line.verb {
        Verb::Create { id, bundle, config: file } => {
            log.record_events();
            let target = create::Target { id, bundle, file };
            create::prepare(&target, line, &runtime, &config, config_error)?;
        }
        Verb::Exec { id, process } => exec::prepare(id, process, line)?,
        Verb::Other => {}
    }
    runtime.exec(line)
}
