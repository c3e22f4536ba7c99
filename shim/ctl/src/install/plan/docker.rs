//! Docker: a runtime in `daemon.json`, and the hook that `docker run --gpus` requires.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use gpushim_core::container::toolkit::HOOK_NAME;
use serde_json::{Value, json};

use super::common::{Options, Plan};
use super::layers::{Layer, default_flag, layers};
use super::setup::Setup;
use crate::install::change::Change;
use crate::install::content::Content;
use crate::install::engine::Engine;

pub struct Facts {
    pub is_root: bool,
    /// What is at `hook_path()`.
    pub hook: Hook,
    /// Where the caller's `PATH` finds a program with the hook's name.
    pub hook_on_path: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Hook {
    Missing,
    ScriptOrLink,
    /// A file that cannot be read as text, which is taken to be NVIDIA's hook.
    Binary,
}

/// The path of the symbolic link to gpushim that an install creates under the name of NVIDIA's
/// hook. dockerd accepts `--gpus` only if it finds a program of that name when it starts.
pub fn hook_path() -> PathBuf {
    Path::new("/usr/local/bin").join(HOOK_NAME)
}

pub fn plan(options: &Options, setup: &Setup, facts: &Facts) -> Result<Plan> {
    ensure!(
        options.name != "runc",
        "Docker reserves the name runc; use --default in place of --name"
    );
    let options = options.beside_flags(Engine::Docker, setup)?;
    // Docker refuses a runtime that has both a path and a shim, so the shim's keys are removed.
    let entry = json!({ "path": options.program, "runtimeType": null, "options": null });
    let layers = layers(Engine::Docker, setup, options.name);
    let mut settings = Vec::new();
    if let Some(flag) = default_flag(Engine::Docker, &setup.launch)
        && let Some(Layer { registration, .. }) = layers.iter().find(|l| l.default().is_some())
    {
        ensure!(
            flag.value == options.name,
            "dockerd will not start with both {flag} and this file's default-runtime; {}",
            flag.removal()
        );
        settings.push((registration.default.clone(), Value::Null));
    }
    let register = |layer| options.register(layer, &entry, settings.clone());
    let mut changes: Vec<_> = options.targets(&layers).map(register).collect();
    let mut notes = vec![format!(
        "Use it with: docker run --runtime {} --annotation gpushim/gpus=0 IMAGE",
        options.name
    )];

    let has_hook_elsewhere = facts.hook_on_path.as_ref().is_some_and(|path| *path != hook_path());
    if has_hook_elsewhere || facts.hook == Hook::Binary {
        notes.push(
            "If you remove NVIDIA's toolkit, run this again so that --gpus keeps working.".into(),
        );
    } else if facts.is_root && facts.hook == Hook::Missing {
        let link = Content::Link(options.program.into());
        changes.push(Change::Replace { path: hook_path(), content: Some(link) });
    }
    Ok(Plan { changes, notes })
}
