//! Starts containers with enroot, or with a stand-in for it, because Debian does not package enroot.
//!
//! The stand-in follows enroot's documentation: it runs the hooks, and then applies the mounts and
//! variables that they wrote.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{command, on_path, run, scratch_dir};
use crate::user::User;

const STAND_IN: &str = include_str!("../scripts/enroot-start.sh");

pub struct Enroot {
    /// The container's root filesystem.
    pub root: PathBuf,
    real: bool,
}

impl Enroot {
    /// Returns the stand-in, and then the real enroot if it is on PATH. Each has a copy of `image`.
    pub fn each(image: &Path) -> Result<Vec<Self>> {
        let kinds = [Some(false), on_path("enroot").map(|_| true)];
        let copy = |real| {
            let root = scratch_dir("enroot")?.join("image");
            copy_image(image, &root)?;
            Ok(Self { root, real })
        };
        kinds.into_iter().flatten().map(copy).collect()
    }

    /// Returns a command that runs `script` in the container, as root or `user`, under `wrapper`.
    pub fn start(&self, user: Option<&User>, wrapper: &str, script: &str) -> Result<Command> {
        let (owner, data) =
            (user.map_or(0, |_| User::ID), self.root.parent().unwrap_or(&self.root));
        run(&format!("chown -hR {owner}:{owner} {}", data.display()))?;
        let words = if self.real {
            "enroot start image"
        } else {
            "unshare --map-root-user --mount bash -c"
        };
        let mut start = command(wrapper);
        let inner = user.map_or_else(|| command(words), |user| user.command(words));
        start
            .arg(inner.get_program())
            .args(inner.get_args())
            .envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if !self.real {
            start.args([STAND_IN, "enroot"]).arg(&self.root);
        }
        start
            .args(["sh", "-c", script])
            .env("ENROOT_DATA_PATH", data)
            .env("ENROOT_LOGIN_SHELL", "n")
            .current_dir("/");
        Ok(start)
    }
}

/// Copies `image` to `root`, and adds the files that enroot expects in a container.
pub(crate) fn copy_image(image: &Path, root: &Path) -> Result<()> {
    std::fs::create_dir_all(root)?;
    run(&format!("cp -aT {} {}", image.display(), root.display()))?;
    run(&format!("touch {0}/etc/fstab {0}/etc/environment {0}/etc/group", root.display())).map(drop)
}
