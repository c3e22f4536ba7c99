//! Reading the facts that each engine's planner needs, and calling that planner.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_core::container::toolkit::HOOK_NAME;
use gpushim_core::scheduler::SCHEDULERS;
use gpushim_host::log::PassOver;
use nix::unistd::{AccessFlags, access};

use super::engine::Engine;
use super::plan::{Options, Plan, containerd, crio, docker, enroot, k3s, podman, slurm};
use super::sources::{self, Sources};
use super::staging::Staging;
use super::{disk, locate, service};
use crate::caller::{is_root, on_path};

/// Plans an install. The files that it may change are read through `staging`.
pub fn plan(engine: Engine, options: &Options, staging: &Staging) -> Result<Plan> {
    let config = options.config;
    let Sources { setup, errors, loaded_instead, .. } = sources::read(engine, config, staging)?;
    // The restart that follows an install would stop an engine that cannot load its files.
    if let Some(error) = errors.into_iter().next() {
        return Err(error);
    }
    let text = || anyhow::Ok(staging.read_text(config)?.unwrap_or_default());
    let mut plan = match engine.owner_of(config) {
        Engine::Docker => docker::plan(options, &setup, &docker_facts(staging))?,
        Engine::Podman => podman::plan(options, &setup),
        Engine::Containerd => containerd::plan(options, &setup)?,
        Engine::K3s => k3s::plan(options, &text()?, &setup)?,
        Engine::Crio => crio::plan(options, &setup)?,
        Engine::Enroot => enroot::plan(options, &enroot_facts(config, staging)?)?,
        Engine::Slurm => slurm::plan(options, &slurm_facts(config, text()?, staging)?)?,
    };
    if let Some(main) = loaded_instead {
        plan.notes.push(format!(
            "A {engine} that reads {} does not load this file. To set that one up, install \
             without --config.",
            main.display()
        ));
    }
    Ok(plan)
}

fn docker_facts(staging: &Staging) -> docker::Facts {
    let hook = match staging.read(&docker::hook_path()).pass_over("cannot read the hook as text") {
        Some(None) => docker::Hook::Missing,
        Some(Some(_)) => docker::Hook::ScriptOrLink,
        None => docker::Hook::Binary,
    };
    docker::Facts { is_root: is_root(), hook, hook_on_path: on_path(HOOK_NAME) }
}

fn slurm_facts(config: &Path, text: String, staging: &Staging) -> Result<slurm::Facts> {
    let (mut pending, mut includes) = (slurm_includes(config, &text), Vec::new());
    while let Some(named) = pending.pop() {
        let path = disk::resolve(&named);
        let is_new =
            path != disk::resolve(config) && includes.iter().all(|(seen, _)| *seen != path);
        if is_new && let Some(text) = staging.read_text(&path)? {
            pending.extend(slurm_includes(&named, &text));
            includes.push((path, text));
        }
    }
    Ok(slurm::Facts { text, includes, launch: service::launch(Engine::Slurm) })
}

/// `oci.conf` includes files as `slurm.conf` does.
fn slurm_includes(path: &Path, text: &str) -> Vec<PathBuf> {
    let slurm = SCHEDULERS.iter().filter(|scheduler| scheduler.name == "Slurm");
    let files = slurm.filter_map(|scheduler| scheduler.config.as_ref());
    let names = files.flat_map(|file| (file.parse)(text).includes);
    names.map(|name| path.with_file_name("").join(name)).collect()
}

fn enroot_facts(dir: &Path, staging: &Staging) -> Result<enroot::Facts> {
    let mut stock_hooks = Vec::new();
    for hook in enroot::STOCK_HOOKS {
        let path = dir.join(hook);
        if let Some(content) = staging.read(&path)? {
            stock_hooks.push((path, content));
        }
    }
    let system_dir = locate::enroot_system_dir();
    let is_executable = |hook: &&str| access(&system_dir.join(hook), AccessFlags::X_OK).is_ok();
    let system_hooks_run = enroot::STOCK_HOOKS.iter().any(is_executable);
    Ok(enroot::Facts { stock_hooks, system_dir, system_hooks_run })
}
