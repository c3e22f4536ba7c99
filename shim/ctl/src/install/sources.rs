//! Reading an engine's configuration files in the order in which the engine loads them.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use gpushim_host::log::PassOver;
use gpushim_host::system::subprocess;

use super::engine::Engine;
use super::format::Format;
use super::plan::{ConfigFile, Release, Setup, k3s, strings, versions};
use super::service::{self, Launch};
use super::staging::Staging;
use super::{disk, locate};
use crate::caller::on_path;

const VERSION_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Sources {
    pub setup: Setup,
    /// Why the engine cannot load the files that `setup` lacks.
    pub errors: Vec<Error>,
    /// The files that a flag or an import names, without which the engine does not start.
    pub required: Vec<PathBuf>,
    /// The main file of the host's engine, if that does not load the file to install into.
    pub loaded_instead: Option<PathBuf>,
}

/// Reads the configuration that `config` is a part of, as it will be once `staging` is written.
pub fn read(engine: Engine, config: &Path, staging: &Staging) -> Result<Sources> {
    let engine = engine.owner_of(config);
    let launch = service::launch(engine);
    let release = if engine == Engine::Containerd { containerd_release(&launch) } else { None };
    let load = |paths: &[PathBuf], release| load(engine, release, paths, config, staging);
    let mut paths = match engine {
        Engine::Docker | Engine::Containerd => vec![locate::default_config(engine, &launch)?],
        Engine::Podman => locate::podman_files(config)?,
        Engine::Crio => locate::crio_files(&launch, config),
        Engine::K3s => return Ok(load(&[config.with_file_name(k3s::GENERATED_FILE)], None).0),
        Engine::Enroot | Engine::Slurm => return Ok(Sources::default()),
    };
    let (mut sources, has_config) = load(&paths, release);
    if has_config {
        sources.required.extend(locate::required_file(engine, &launch));
        sources.setup.launch = launch;
        return Ok(sources);
    }
    // `config` is taken to belong to another daemon. CRI-O's files still say where conmon is.
    let is_near = |path: &PathBuf| path.parent().is_some_and(|dir| config.starts_with(dir));
    let main = locate::required_file(engine, &launch)
        .or_else(|| paths.iter().find(|path| path.exists() || is_near(path)).cloned());
    if engine != Engine::Crio {
        paths.clear();
    }
    paths.push(config.into());
    Ok(Sources { loaded_instead: main, ..load(&paths, None).0 })
}

/// Loads `paths`, and containerd's imports breadth first. Also says whether `config` is among them.
fn load(
    engine: Engine,
    release: Option<Release>,
    paths: &[PathBuf],
    config: &Path,
    staging: &Staging,
) -> (Sources, bool) {
    let mut sources = Sources::default();
    sources.setup.release = release;
    let mut default_imports = versions::default_imports(release);
    let (mut pending, mut seen) = (VecDeque::from(paths.to_vec()), Vec::new());
    let (format, target) = (Format::of(engine), disk::resolve(config));
    while let Some(path) = pending.pop_front() {
        let resolved = disk::resolve(&path);
        if seen.contains(&resolved) || (resolved != target && resolved.is_dir()) {
            continue;
        }
        let is_config = resolved == target;
        seen.push(resolved);
        // Only the main file has default imports, and it has them even if it is missing.
        let default_imports = default_imports.take();
        let document = match staging.read_text(&path) {
            Ok(None) if !is_config && default_imports.is_none() => {
                if sources.required.contains(&path) {
                    let path = path.display();
                    let remedy = "create it, or remove it from `imports`";
                    sources
                        .errors
                        .push(anyhow!("containerd imports {path}, which is missing; {remedy}"));
                }
                continue;
            }
            Ok(text) if is_config => format.parse(&text.unwrap_or_default()),
            Ok(text) => {
                format.parse(&text.unwrap_or_default()).with_context(|| path.display().to_string())
            }
            Err(error) => Err(error),
        };
        let Some(document) = document.map_err(|error| sources.errors.push(error)).ok() else {
            continue;
        };
        if engine.is_containerd() {
            let default = default_imports.filter(|_| document["imports"].is_null());
            for import in strings(&document["imports"]).chain(default) {
                let import = disk::clean(&path.with_file_name("").join(import));
                if import.to_string_lossy().contains('*') {
                    pending.extend(disk::glob_with(&import, config));
                } else {
                    sources.required.push(import.clone());
                    pending.push_back(import);
                }
            }
        }
        let path = if is_config { config.into() } else { path };
        sources.setup.files.push(ConfigFile { path, document });
    }
    (sources, seen.contains(&target))
}

fn containerd_release(launch: &Launch) -> Option<Release> {
    let program = launch.program("containerd").map(PathBuf::from).or_else(|| on_path("containerd"));
    let output = subprocess::run(Command::new(program?).arg("--version"), &[], VERSION_TIMEOUT);
    let output = output.pass_over("cannot ask containerd for its version")?;
    // The line is "containerd PACKAGE VERSION REVISION", with a VERSION such as "v2.1.9+ds1".
    let line = String::from_utf8(output.stdout).ok()?;
    let version = line.split_whitespace().nth(2)?.trim_start_matches('v');
    let mut numbers = version.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}
