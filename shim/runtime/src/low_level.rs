//! Choosing the low-level runtime for one call. A container stays with the runtime that created it,
//! whatever has been installed or configured since.

use anyhow::{Error, Result};
use gpushim_config::Config;
use gpushim_host::config::has_lost_runtimes;
use gpushim_host::log::PassOver;
use gpushim_host::runtime::Runtime;
use gpushim_host::runtime_state::{Kind, RuntimeState};
use gpushim_host::state::ContainerStore;

use crate::command_line::CommandLine;

/// Also returns a runtime's state for the container that `line` names, if there is one.
pub fn choose(line: &CommandLine, config: &Config) -> Result<(Runtime, Option<RuntimeState>)> {
    let usual = Runtime::find(line.wanted_runtime(), config);
    let usual_kind = usual.as_ref().ok().and_then(Runtime::kind);
    let Some(id) = line.id else { return Ok((usual?, None)) };
    let Some(existing) = RuntimeState::find(id, line.root, usual_kind) else {
        return Ok((usual?, None));
    };
    // `gpushim-crun delete` must not reach a container of the same ID under runc's default root.
    let names_its_runtime = line.wanted_runtime().is_some() && line.root.is_none();
    if usual_kind == Some(existing.kind) || names_its_runtime {
        return Ok((usual?, Some(existing)));
    }
    // A program of an unknown name may be a wrapper around the container's runtime.
    let may_be_wrapper = usual.is_ok() && usual_kind.is_none();
    let creator = stored_runtime(id, &existing)
        .or_else(|| if may_be_wrapper { None } else { installed(existing.kind, config) });
    Ok((creator.map_or(usual, Ok)?, Some(existing)))
}

/// Why a new container does not get the configured runtime, if `config_error` has that effect.
pub fn lost_setting(config: &Config, config_error: Option<&Error>) -> Option<String> {
    let error = config_error.filter(|_| has_lost_runtimes(config))?;
    Some(format!("`runtimes` is ignored: {error:#}"))
}

/// The state of an edited container has the runtime's exact path.
fn stored_runtime(id: &str, existing: &RuntimeState) -> Option<Runtime> {
    let location = existing.edit().pass_over("the runtime's state")??.location;
    let state = ContainerStore { location }.read(id).pass_over("the container's state")??;
    Some(Runtime(state.runtime))
        .filter(|runtime| runtime.kind() == Some(existing.kind) && runtime.0.is_file())
}

fn installed(kind: Kind, config: &Config) -> Option<Runtime> {
    let listed = config.runtimes.iter().filter(|name| Kind::of_program(name) == Some(kind));
    let mut names = listed.filter_map(|name| name.file_name()).chain([kind.name().as_ref()]);
    names.find_map(|name| Runtime::find(Some(name), config).pass_over("the container's runtime"))
}
