//! `exec`: giving the new process what its own container's first process got.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_cdi::bundle::{Document, Env};
use gpushim_config::Config;
use gpushim_core::apply;
use gpushim_core::container::engine;
use gpushim_core::vendor::Vendor;
use gpushim_core::wire::state::ProcessSettings;
use gpushim_host::bundle::{Bundle, MAX_CONFIG_BYTES, read_config};
use gpushim_host::log::PassOver;
use gpushim_host::probe::nvidia::discovery;
use gpushim_host::runtime::Runtime;
use gpushim_host::runtime_state::{Kind, RuntimeState};
use gpushim_host::system::files;
use gpushim_host::system::process::leave_in_memory;
use gpushim_host::system::replace::{Access, replace};

use crate::command_line::{CommandLine, ExecArgs};
use crate::container_state;
use crate::sharing::lock_bundle;

/// Returns the command line for the runtime, if that differs from `line`.
pub fn adjust(
    exec: &ExecArgs,
    line: &CommandLine,
    runtime: &Runtime,
    existing: Option<&RuntimeState>,
    config: &Config,
) -> Result<Option<Vec<OsString>>> {
    let mut settings = container_state::read(exec.id, line, existing)?.map(|state| state.process);
    if let Some(visibility) = settings.as_mut().and_then(|settings| settings.visibility.as_mut()) {
        visibility.may_have_shifted = match visibility.vendor {
            Vendor::Nvidia => discovery::may_have_lost(&visibility.counted, config),
            // AMD's partitions share UUIDs, so only an ordinal can name one.
            Vendor::Amd => false,
        };
    }
    if let Some(file) = exec.process {
        let Some(settings) = settings else { return Ok(None) };
        return edit_file(file, &settings, exec, line)
            .with_context(|| format!("exec: {}", file.display()));
    }

    // gpushim cannot tell what an unknown flag does to the process, so it cannot build that process.
    let Some(existing) =
        existing.filter(|_| !exec.has_unknown_flag && !exec.flags.command.is_empty())
    else {
        return settings.map_or(Ok(None), |settings| add_variables(&settings, exec, line, runtime));
    };
    let process = container_process(existing, settings.is_some(), config);
    // gpushim never stops a container that it has not edited.
    let process = if settings.is_some() { process? } else { process.pass_over("exec").flatten() };
    let Some(mut process) = process else { return Ok(None) };
    if existing.kind == Kind::Crun {
        exec.flags.clear_as_crun_does(&mut process)?;
    }
    exec.flags.apply(&mut process).context("exec")?;
    if let Some(settings) = &settings {
        apply::process::apply(settings, &mut process).context("exec")?;
    }
    let file = leave_in_memory(&serde_json::to_vec(&process)?)?;
    Ok(Some(exec.with_process(line.args, &file)))
}

fn edit_file(
    file: &Path,
    settings: &ProcessSettings,
    exec: &ExecArgs,
    line: &CommandLine,
) -> Result<Option<Vec<OsString>>> {
    let bytes = files::read(file, MAX_CONFIG_BYTES)?;
    let mut process = Document::parse(str::from_utf8(&bytes)?)?;
    let before = serde_json::to_vec(&process)?;
    apply::process::apply(settings, &mut process)?;
    let after = serde_json::to_vec(&process)?;
    if after == before {
        return Ok(None);
    }
    if engine::made_process_file(file) {
        replace(file, &after, Access::same_as(file)?)?;
        return Ok(None);
    }
    // A user's file may be used again. gpushim's values would then pass for the user's own choice.
    Ok(Some(exec.with_process(line.args, &leave_in_memory(&after)?)))
}

/// The process that an `exec` starts from, without the edit of any other container that shares the
/// bundle. Returns `None` if neither the container nor its bundle is edited.
fn container_process(
    existing: &RuntimeState,
    is_edited: bool,
    config: &Config,
) -> Result<Option<Document>> {
    let mut document = match existing.copy_of_config() {
        Some(_) if !is_edited => return Ok(None),
        Some(copy) => Document::parse(str::from_utf8(&read_config(&copy)?)?)?,
        None => {
            let dir = existing.bundle()?;
            let _turn = lock_bundle(&dir, &dir.join("config.json"), config)?;
            let bundle = Bundle::open(&dir)?;
            if !is_edited && !bundle.was_edited() {
                return Ok(None);
            }
            bundle.document()?
        }
    };
    document.get(&["process"]).map(Some)
}

/// Of the container's settings, only the variables can be given as flags. The last `--env` counts.
fn add_variables(
    settings: &ProcessSettings,
    exec: &ExecArgs,
    line: &CommandLine,
    runtime: &Runtime,
) -> Result<Option<Vec<OsString>>> {
    // crun uses the container's variables by itself, but older versions drop them all at any `--env`.
    let has_shifted = settings.visibility.as_ref().is_some_and(|gpus| gpus.may_have_shifted);
    if runtime.kind() == Some(Kind::Crun) && exec.flags.env.is_empty() && !has_shifted {
        return Ok(None);
    }
    let entries = apply::process::variables(settings, &Env(exec.flags.env.clone()))?;
    let flags = entries.into_iter().flat_map(|entry| [exec.env_flag.into(), entry.into()]);
    Ok(Some(exec.with_flags(line.args, flags)))
}
