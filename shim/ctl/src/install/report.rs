//! What `install` and `uninstall` print.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::args::Common;
use super::engine::Engine;
use super::service;
use super::staging::Staging;
use crate::output;

/// The changes to one engine.
#[derive(Serialize)]
pub struct Outcome {
    engine: Engine,
    changed: Vec<PathBuf>,
    diff: String,
    /// Notes for the user, such as how to restart the engine.
    next: Vec<String>,
}

impl Outcome {
    /// Compares `staging` with the disk, so it must be called before the files are written.
    pub fn new(engine: Engine, staging: &Staging, mut notes: Vec<String>) -> Result<Self> {
        let (changed, diffs): (Vec<_>, Vec<_>) = staging.diffs()?.into_iter().unzip();
        if !changed.is_empty()
            && let Some(command) = service::restart_command(engine)
        {
            notes.push(format!("Now run: {command}"));
        }
        Ok(Self { engine, changed, diff: diffs.concat(), next: notes })
    }
}

pub fn print(outcomes: &[Outcome], args: &Common) -> Result<()> {
    if args.json {
        return output::json(&outcomes);
    }
    for Outcome { engine, changed, diff, next } in outcomes {
        if changed.is_empty() {
            output::line(&format!("{engine}: nothing to change"))?;
        } else if args.dry_run {
            output::text(diff)?;
            continue;
        }
        for path in changed {
            output::line(&format!("{engine}: changed {}", path.display()))?;
        }
        for note in next {
            output::line(&format!("  {note}"))?;
        }
    }
    Ok(())
}
