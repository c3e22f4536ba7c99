//! Reading the facts that each engine's planner needs, and calling that planner.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_config::Glob;
use gpushim_core::container::toolkit::HOOK_NAME;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;
use nix::unistd::{AccessFlags, access};

use super::content::text_of;
use super::engine::Engine;
use super::plan::{Options, Plan, TomlFile, containerd, crio, docker, enroot, k3s, podman, slurm};
use super::staging::Staging;
use super::{detect, disk};
use crate::caller::{is_root, on_path};

/// Plans an install. The files that it may change are read through `staging`.
pub fn plan(engine: Engine, options: &Options, staging: &Staging) -> Result<Plan> {
    let config = options.config;
    let text = || anyhow::Ok(text_of(staging.read(&disk::resolve(config))?.as_ref()));
    let is_template = config.extension().is_some_and(|extension| extension == "tmpl");
    match engine {
        Engine::Docker => docker::plan(options, &docker_facts(staging)),
        Engine::Podman => Ok(podman::plan(options)),
        Engine::Containerd | Engine::K3s if is_template => {
            k3s::plan(options, &k3s_facts(config, text()?))
        }
        Engine::Containerd | Engine::K3s => {
            containerd::plan(options, &containerd_facts(config, text()?)?)
        }
        Engine::Crio => crio::plan(options, &crio_facts(config, text()?)?),
        Engine::Enroot => enroot::plan(options, &enroot_facts(config, staging)?),
        Engine::Slurm => slurm::plan(options, &text()?),
    }
}

fn docker_facts(staging: &Staging) -> docker::Facts {
    let hook = match staging.read(&docker::hook_path()).pass_over("cannot read the hook as text") {
        Some(None) => docker::Hook::Missing,
        Some(Some(_)) => docker::Hook::ScriptOrLink,
        None => docker::Hook::Binary,
    };
    docker::Facts { is_root: is_root(), hook, hook_on_path: on_path(HOOK_NAME) }
}

fn containerd_facts(config: &Path, text: String) -> Result<containerd::Facts> {
    let mut imports = Vec::new();
    for pattern in containerd::import_patterns(config, &text)? {
        let glob = Glob::new(&pattern.file_name().unwrap_or_default().to_string_lossy());
        for name in names_in(pattern.parent().unwrap_or(&pattern)) {
            let path = pattern.with_file_name(&name);
            if glob.matches(&name) && path != config {
                imports.push(read_toml(path)?);
            }
        }
    }
    let main =
        read_toml(containerd::MAIN_FILE.into()).pass_over("cannot read containerd's main file");
    Ok(containerd::Facts { text, main, imports })
}

fn k3s_facts(template: &Path, text: String) -> k3s::Facts {
    let generated = read_toml(template.with_file_name(k3s::GENERATED_FILE));
    k3s::Facts { text, generated: generated.pass_over("cannot read the file that k3s generated") }
}

fn crio_facts(config: &Path, text: String) -> Result<crio::Facts> {
    let dir = Path::new("/etc/crio/crio.conf.d");
    let mut paths = vec![PathBuf::from("/etc/crio/crio.conf")];
    paths.extend(names_in(dir).into_iter().map(|name| dir.join(name)));
    paths.retain(|path| path != config && path.is_file());
    let others = paths.into_iter().map(read_toml).collect::<Result<_>>()?;
    Ok(crio::Facts { text, others })
}

fn enroot_facts(dir: &Path, staging: &Staging) -> Result<enroot::Facts> {
    let mut stock_hooks = Vec::new();
    for hook in enroot::STOCK_HOOKS {
        let path = dir.join(hook);
        if let Some(content) = staging.read(&path)? {
            stock_hooks.push((path, content));
        }
    }
    let system_dir = detect::enroot_system_dir();
    let is_executable = |hook: &&str| access(&system_dir.join(hook), AccessFlags::X_OK).is_ok();
    let system_hooks_run = enroot::STOCK_HOOKS.iter().any(is_executable);
    Ok(enroot::Facts { stock_hooks, system_dir, system_hooks_run })
}

fn read_toml(path: PathBuf) -> Result<TomlFile> {
    let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    TomlFile::parse(path, &text)
}
