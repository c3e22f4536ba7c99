//! Whether an install still works, for `doctor`.

use std::path::PathBuf;

use anyhow::Result;
use gpushim_host::log::PassOver;

use super::engine::Engine;
use super::plan::audit;
use super::receipt::Receipt;
use super::service::{self, Launch};
use super::staging::Staging;
use super::{disk, locate, sources};

pub enum Trouble {
    /// The engine does not start, or does not run gpushim. Installing again repairs that.
    Broken(String),
    /// gpushim is no longer the default runtime.
    NotDefault(String),
    /// The install is in the engine's usual file, but a flag makes the daemon read this one.
    Moved(PathBuf),
}

/// The file that an install into `engine` changes when `--config` is not given.
pub fn default_config(engine: Engine) -> Result<PathBuf> {
    locate::default_config(engine, &service::launch(engine))
}

/// Compares a receipt with the host.
pub fn trouble(receipt: &Receipt) -> Option<Trouble> {
    if let Some(problem) = changed_file(receipt) {
        return Some(Trouble::Broken(problem));
    }
    let Receipt { engine, config, .. } = receipt;
    let sources = sources::read(*engine, config, &Staging::default());
    let sources = sources.pass_over("cannot read the engine's files")?;
    let is_usual = locate::default_config(*engine, &Launch::default()).is_ok_and(|p| p == *config);
    if is_usual
        && sources.loaded_instead.is_some()
        && let Some(path) = default_config(*engine).ok().filter(|path| path != config)
    {
        return Some(Trouble::Moved(path));
    }
    let (engine, options) = (engine.owner_of(config), receipt.options());
    match audit::fault(engine, &options, &sources.setup) {
        Some(fault) => Some(Trouble::Broken(fault)),
        None => audit::lost_default(engine, &options, &sources.setup).map(Trouble::NotDefault),
    }
}

fn changed_file(receipt: &Receipt) -> Option<String> {
    if !receipt.program.exists() {
        return Some(format!("{} is gone", receipt.program.display()));
    }
    let config = disk::resolve(&receipt.config);
    receipt.edits.iter().find_map(|edit| {
        let current = disk::read(&edit.path).pass_over("cannot check an installed file").flatten();
        // Another file was changed only because it overrode the install, which it no longer can.
        if current.is_none() && edit.registration.is_some() && edit.path != config {
            return None;
        }
        let problem = edit.problem(current.as_ref())?;
        Some(format!("{} {problem}", edit.path.display()))
    })
}
