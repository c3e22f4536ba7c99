use std::path::Path;

use anyhow::{Result, ensure};
use gpushim::hook::toolkit::HOOK_NAME;
use serde_json::json;

use super::change::{Change, State};
use super::settings::{Format, Key};
use super::{Setup, is_root, on_path, user_dir};

pub fn is_rootless() -> bool {
    user_dir("XDG_DATA_HOME", ".local/share").is_ok_and(|dir| dir.join("docker").exists())
}

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    ensure!(setup.name != "runc", "Docker keeps the name runc for itself; use --default");
    // Docker refuses a runtime that has both a path and a shim.
    let entry = json!({ "path": setup.program, "runtimeType": null, "options": null });
    let keys = [Key::new(&["runtimes"]), Key::new(&["default-runtime"])];
    let mut changes = vec![setup.register(Format::Json, keys, &["path"], &entry, Vec::new())];

    // `--gpus` works only where dockerd finds a program of this name when it starts.
    let hook = Path::new("/usr/local/bin").join(HOOK_NAME);
    let has_toolkit =
        on_path(HOOK_NAME).is_some_and(|found| found != hook) || setup.files.read(&hook).is_err();
    let mut notes = vec![format!(
        "Use it with: docker run --runtime {} --annotation gpushim/gpus=0 IMAGE",
        setup.name
    )];
    if is_root() && !has_toolkit && setup.files.read(&hook)?.is_none() {
        changes.push(Change::Whole(hook, Some(State::Link(setup.program.into()))));
    } else if has_toolkit {
        notes.push(
            "If you remove NVIDIA's toolkit, install again so that --gpus keeps working.".into(),
        );
    }
    Ok((changes, notes))
}
