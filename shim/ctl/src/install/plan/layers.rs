//! What each of an engine's files and flags says about one runtime, and about the default runtime.

use serde_json::Value;

use super::setup::{ConfigFile, Setup};
use super::versions;
use crate::install::engine::Engine;
use crate::install::format::Format;
use crate::install::key::Key;
use crate::install::registration::Registration;
use crate::install::service::{Flag, Launch};

/// One file, which overrides the files before it.
pub struct Layer<'a> {
    pub file: &'a ConfigFile,
    /// Where the runtime is, or would be, in this file.
    pub registration: Registration,
    /// Whether the engine uses the runtimes in this file.
    pub counts: bool,
}

impl Layer<'_> {
    pub fn runtimes(&self) -> &Value {
        self.registration.runtimes.get(&self.file.document)
    }

    pub fn entry(&self) -> &Value {
        self.registration.entry().get(&self.file.document)
    }

    pub fn program(&self) -> &Value {
        self.registration.program.get(self.entry())
    }

    pub fn default(&self) -> Option<&str> {
        self.registration.default.get(&self.file.document).as_str()
    }
}

/// The layers for the runtime `name`, in the order of `setup.files`.
pub fn layers<'a>(engine: Engine, setup: &'a Setup, name: &str) -> Vec<Layer<'a>> {
    let layer = |file| {
        let (table, program, default): (_, &[&str], _) = match engine {
            Engine::Docker => (Key::new(&[]), &["path"], "default-runtime"),
            // Podman's whole entry is a list of paths to try.
            Engine::Podman => (Key::new(&["engine"]), &[], "runtime"),
            Engine::Crio => (Key::new(&["crio", "runtime"]), &["runtime_path"], "default_runtime"),
            Engine::Containerd | Engine::K3s => {
                let section = versions::section(versions::of_section(file, setup));
                (section, &["options", "BinaryName"], "default_runtime_name")
            }
            Engine::Enroot | Engine::Slurm => return None,
        };
        let registration = Registration {
            format: Format::of(engine),
            runtimes: table.join(&["runtimes"]),
            name: name.into(),
            program: Key::new(program),
            default: table.join(&[default]),
        };
        let counts = !engine.is_containerd() || versions::counts(file, setup);
        Some(Layer { file, registration, counts })
    };
    setup.files.iter().filter_map(layer).collect()
}

/// The flag that names the engine's default runtime.
pub fn default_flag(engine: Engine, launch: &Launch) -> Option<Flag> {
    let flag = launch.flag(&["default-runtime"]);
    match engine {
        Engine::Docker => flag,
        Engine::Crio => flag.or(launch.variable("CONTAINER_DEFAULT_RUNTIME")),
        _ => None,
    }
}

/// The flag that defines a runtime named `name`.
pub fn runtime_flag(engine: Engine, launch: &Launch, name: &str) -> Option<Flag> {
    let (flags, variable, separator) = match engine {
        Engine::Docker => (launch.flags(&["add-runtime"]), None, '='),
        Engine::Crio => (launch.flags(&["runtimes"]), launch.variable("CONTAINER_RUNTIMES"), ':'),
        _ => return None,
    };
    let is_named = |runtime: &str| runtime.split(separator).next().map(str::trim) == Some(name);
    flags.into_iter().chain(variable).find(|flag| flag.value.split(',').any(is_named))
}
