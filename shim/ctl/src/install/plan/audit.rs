//! Whether an install still takes effect among the engine's other files and its flags.

use super::common::Options;
use super::k3s;
use super::layers::{Layer, default_flag, layers};
use super::setup::Setup;
use crate::install::engine::Engine;

/// If the engine will not start, or will not run gpushim under the install's name, says why.
pub fn fault(engine: Engine, options: &Options, setup: &Setup) -> Option<String> {
    let layers = layers(engine, setup, options.name);
    if engine == Engine::Docker
        && layers.iter().any(|layer| layer.default().is_some())
        && let Some(flag) = default_flag(engine, &setup.launch)
    {
        return Some(format!("dockerd will not start with both {flag} and a default in its file"));
    }
    let counting: Vec<_> = layers.iter().filter(|layer| layer.counts).collect();
    let definer = counting.iter().rfind(|layer| !layer.program().is_null());
    let is_in_effect = match definer.map(|layer| layer.program()) {
        // k3s's generated file is out of date until k3s restarts.
        program if engine == Engine::K3s => program.is_none_or(k3s::is_gpushim),
        Some(program) => program == options.program || program[0] == options.program,
        None => false,
    };
    let path = definer.or(counting.last())?.file.path.display();
    (!is_in_effect).then(|| format!("{path} overrides the runtime {}", options.name))
}

/// The program of the default runtime, if the engine's files name both.
pub fn default_program(engine: Engine, setup: &Setup) -> Option<String> {
    let any_name = layers(engine, setup, "");
    let name = any_name.iter().rev().filter(|layer| layer.counts).find_map(Layer::default)?;
    let layers = layers(engine, setup, name);
    let mut counting = layers.iter().rev().filter(|layer| layer.counts);
    counting.find_map(|layer| layer.program().as_str().filter(|p| !p.is_empty()).map(String::from))
}

/// If the install made gpushim the default runtime and it no longer is, says why.
pub fn lost_default(engine: Engine, options: &Options, setup: &Setup) -> Option<String> {
    let layers = layers(engine, setup, options.name);
    let mut counting = layers.iter().filter(|layer| layer.counts);
    let default = match default_flag(engine, &setup.launch) {
        Some(flag) => flag.value,
        None if layers.is_empty() => return None,
        None => counting.rfind(|layer| layer.default().is_some()).map_or_else(
            || "the engine's built-in one".into(),
            |layer| layer.default().unwrap_or_default().into(),
        ),
    };
    (options.default && default != options.name)
        .then(|| format!("the default runtime is now {default}, and not {}", options.name))
}
