//! `checkpoint`, which notes what the container has, and `restore`, which gives it the same again.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, anyhow};
use gpushim_core::container::engine;
use gpushim_core::plan::Plan;
use gpushim_core::restore::{check_restorable, check_unchanged, resources_of};
use gpushim_core::wire::checkpoint::{FILE_NAME, Resources};
use gpushim_core::wire::state::ContainerState;
use gpushim_host::checkpoint;
use gpushim_host::runtime::Runtime;
use gpushim_host::runtime_state::{Kind, RuntimeState};

use crate::command_line::{CheckpointArgs, CommandLine};
use crate::container_state;

/// The runtimes' default for `--image-path`.
const DEFAULT_IMAGE_DIR: &str = "checkpoint";

/// A checkpoint that stops the container is refused if it could not be restored, because the
/// container's work would be lost.
pub fn note_resources(
    args: &CheckpointArgs,
    line: &CommandLine,
    existing: Option<&RuntimeState>,
) -> Result<()> {
    let image_dir = args.image_dir.unwrap_or(DEFAULT_IMAGE_DIR.as_ref());
    let state = container_state::read(args.id, line, existing)?;
    if let Some(state) = &state
        && args.stops
    {
        let resources = state.resources.as_ref().context("an earlier gpushim started it");
        resources.and_then(check_restorable).map_err(|reason| {
            anyhow!(
                "this container could not be restored, as {reason}; to checkpoint it all the same, \
                 use --leave-running"
            )
        })?;
    }
    let Some(ContainerState { resources: Some(resources), config, .. }) = state else {
        checkpoint::remove(image_dir);
        return Ok(());
    };
    checkpoint::write(image_dir, &resources)?;
    // Podman exports the edited `config.json` with the checkpoint, but not its backup.
    match config.parent() {
        Some(dir) if engine::made_bundle(dir) => checkpoint::copy_backups(dir, image_dir, true),
        _ => Ok(()),
    }
}

/// Gives a bundle that an engine has imported the backup that its `config.json` names.
pub fn bring_back_backups(image_dir: &Path, bundle_dir: &Path) -> Result<()> {
    if engine::made_bundle(&absolute(bundle_dir)?) {
        checkpoint::copy_backups(image_dir, bundle_dir, false)?;
    }
    Ok(())
}

/// The directory that the runtime will restore from. It enters the bundle before it opens a relative
/// path, but runc has made its default absolute by then.
pub fn image_dir(given: Option<&Path>, bundle_dir: &Path, runtime: &Runtime) -> PathBuf {
    match given {
        Some(dir) => bundle_dir.join(dir),
        None if runtime.kind() == Some(Kind::Crun) => bundle_dir.join(DEFAULT_IMAGE_DIR),
        None => DEFAULT_IMAGE_DIR.into(),
    }
}

/// Fails unless the new `plan` gives the container what it had at its checkpoint.
pub fn check(image_dir: &Path, plan: &Plan) -> Result<()> {
    let now = if plan.changes_nothing() { Resources::default() } else { resources_of(plan) };
    let checked = match checkpoint::read(image_dir)? {
        Some(then) => check_unchanged(&then, &now),
        None if now == Resources::default() => Ok(()),
        None => check_restorable(&now).and(Err(anyhow!(
            "it asks for devices, and {} has no {FILE_NAME} to say which it had",
            image_dir.display()
        ))),
    };
    checked.map_err(|reason| {
        anyhow!(
            "this container cannot be restored, as {reason}; restore it with what it had at its \
             checkpoint, or start a new one"
        )
    })
}
