use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use super::change::{Change, State};
use super::{Setup, on_path, shell_word};

const HOOK: &str = include_str!("../../../../packaging/enroot/98-gpushim.sh");
const STOCK_HOOKS: [&str; 2] = ["hooks.d/98-nvidia.sh", "hooks.d/99-mellanox.sh"];

pub fn system_dir() -> PathBuf {
    // Built from source, enroot has its etc beside its bin.
    let beside = || {
        Some(on_path("enroot")?.canonicalize().ok()?.parent()?.with_file_name("etc/enroot"))
            .filter(|dir| dir.exists())
    };
    env::var_os("ENROOT_SYSCONF_PATH")
        .map(PathBuf::from)
        .or_else(beside)
        .unwrap_or("/etc/enroot".into())
}

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let text = HOOK.replace("exec gpushim", &format!("exec {}", shell_word(setup.program)?));
    let hook = State::File { text, mode: 0o755 };
    let mut changes = vec![Change::Whole(setup.config.join("hooks.d/98-gpushim.sh"), Some(hook))];
    // enroot skips a hook that is not executable. A link's target is not ours to change.
    for path in STOCK_HOOKS.map(|hook| setup.config.join(hook)) {
        match setup.files.read(&path)? {
            Some(State::File { text, mode }) => {
                changes.push(Change::Whole(path, Some(State::File { text, mode: mode & !0o111 })))
            }
            Some(State::Link(_)) => changes.push(Change::Whole(path, None)),
            None => {}
        }
    }
    let mut notes = vec!["Use it with: GPUSHIM_GPUS=0 enroot start IMAGE".into()];
    let is_active =
        |hook: &&str| access(&system_dir().join(Path::new(hook)), AccessFlags::X_OK).is_ok();
    if system_dir() != setup.config && STOCK_HOOKS.iter().any(is_active) {
        notes.push("The system's stock hooks still run first; export NVIDIA_VISIBLE_DEVICES=void to keep them idle.".into());
    }
    Ok((changes, notes))
}
