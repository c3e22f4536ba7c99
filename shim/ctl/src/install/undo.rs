//! Staging the undoing of an install, so that the engine still starts afterwards.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_host::log::PassOver;
use serde_json::Value;

use super::content::text_of;
use super::engine::Engine;
use super::plan::leftovers::{self, Undone};
use super::plan::{audit, k3s};
use super::receipt::Receipt;
use super::receipt_store;
use super::sources::{self, Sources};
use super::staging::Staging;
use crate::caller::on_path;

/// Returns notes for the user. `is_repeated` says that an install of the same name follows.
pub fn stage(receipt: &Receipt, staging: &mut Staging, is_repeated: bool) -> Result<Vec<String>> {
    staging.undo(&receipt.edits)?;
    remove_leftovers(receipt, staging, is_repeated)
        .with_context(|| format!("{} is left as it is", receipt.config.display()))
}

fn remove_leftovers(
    receipt: &Receipt,
    staging: &mut Staging,
    is_repeated: bool,
) -> Result<Vec<String>> {
    let undone = describe(receipt, staging, is_repeated)?;
    let Sources { mut setup, errors, required, .. } =
        sources::read(receipt.engine, &receipt.config, staging)?;
    // A file that the engine cannot load must not keep gpushim from being removed.
    for error in errors {
        Err::<(), _>(error).pass_over("cannot look for gpushim in one of the engine's files");
    }
    if undone.engine == Engine::K3s && !setup.files.is_empty() {
        // k3s writes its first file again when it starts.
        setup.files.remove(0);
        let (template, name) = (staging.read_text(&receipt.config)?, undone.options.name);
        let template = template.unwrap_or_default();
        ensure!(
            is_repeated || !k3s::has_default(&template, name) || k3s::defines(&template, name),
            "it makes {name} the default runtime, and k3s would run no pod without that; remove \
             its default_runtime_name first"
        );
    }
    let mut plan = leftovers::plan(&undone, &setup)?;
    if let Some(program) = audit::default_program(undone.engine, &setup)
        && !Path::new(&program).exists()
        && on_path(&program).is_none()
    {
        plan.notes.push(format!(
            "The default runtime is now {program}, which is missing. Install it, or choose another \
             default, before you restart {}.",
            receipt.engine
        ));
    }
    for change in plan.changes {
        staging.apply(change)?;
    }
    if !is_repeated {
        let empty = if undone.engine == Engine::Docker { "{}\n" } else { "" };
        required.iter().for_each(|path| staging.keep(path, empty));
    }
    Ok(plan.notes)
}

fn describe<'a>(receipt: &'a Receipt, staging: &Staging, is_repeated: bool) -> Result<Undone<'a>> {
    let options = receipt.options();
    let is_sibling = |other: &Receipt| {
        other.engine == receipt.engine
            && other.config != receipt.config
            && other.options().name == options.name
    };
    let mut undone = Undone {
        engine: receipt.engine.owner_of(&receipt.config),
        options,
        entry_before: Value::Null,
        entry_after: Value::Null,
        defaults_before: Vec::new(),
        restored: Vec::new(),
        is_repeated,
        is_shared: receipt_store::all()?.iter().flatten().any(is_sibling),
    };
    for edit in &receipt.edits {
        if staging.read(&edit.path)? == edit.before {
            undone.restored.push(edit.path.clone());
        }
        let Some(registration) = &edit.registration else { continue };
        let before = registration.format.parse(&text_of(edit.before.as_ref()))?;
        let after = registration.format.parse(&text_of(edit.after.as_ref()))?;
        if let Some(default) = registration.default.get(&before).as_str()
            && !registration.runtimes.get(&before)[default].is_null()
        {
            undone.defaults_before.push(default.into());
        }
        // An earlier entry that already ran gpushim is not one to bring back in a copy.
        let entry = registration.entry().get(&before);
        if !entry.is_null() && registration.program.get(entry) != options.program {
            undone.entry_before = entry.clone();
            undone.entry_after = registration.entry().get(&after).clone();
        }
    }
    Ok(undone)
}
