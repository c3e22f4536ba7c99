//! Whether root alone decides what a path leads to. gpushim loads a driver as root and gives it to
//! every container, so it checks this before it uses a directory that nobody has named.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::libc::{S_ISVTX, S_IWGRP, S_IWOTH};

use super::privileges::in_user_namespace;

/// The kernel's limit on the symbolic links in one path.
const MAX_LINKS: u32 = 40;

/// Fails if another user can change `path`, or any directory or link on the way to it. `path` and
/// its absolute links start at `tree`, which is not checked itself.
pub fn check(tree: &Path, path: &Path) -> Result<()> {
    let mut walk = Walk { tree, at: tree.into(), links: 0 };
    walk.follow(path)?;
    // The sticky bit protects the entries that a directory has, but lets others add more.
    ensure_not_writable(&walk.at, walk.at.metadata()?.mode())
}

struct Walk<'a> {
    tree: &'a Path,
    /// The host path that has been reached. It has no links below `tree`.
    at: PathBuf,
    links: u32,
}

impl Walk<'_> {
    fn follow(&mut self, path: &Path) -> Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => self.at = self.tree.into(),
                Component::ParentDir if self.at != self.tree => _ = self.at.pop(),
                Component::Normal(name) => self.enter(self.at.join(name))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn enter(&mut self, path: PathBuf) -> Result<()> {
        let entry = path.symlink_metadata().with_context(|| path.display().to_string())?;
        // In a user namespace, root's files and other users' files show the same owner.
        ensure!(
            entry.uid() == 0 || !in_user_namespace(),
            "a rootless engine cannot see who owns {}; run `sudo gpushimctl discover` first",
            path.display()
        );
        ensure!(entry.uid() == 0, "{} does not belong to root; `chown root` it", path.display());
        if entry.is_symlink() {
            self.links += 1;
            ensure!(self.links <= MAX_LINKS, "{} is in a loop of links", path.display());
            return self.follow(&fs::read_link(&path)?);
        }
        // Nobody else can replace root's entries in a sticky directory, such as /nix/store.
        if !entry.is_dir() || entry.mode() & S_ISVTX == 0 {
            ensure_not_writable(&path, entry.mode())?;
        }
        self.at = path;
        Ok(())
    }
}

fn ensure_not_writable(path: &Path, mode: u32) -> Result<()> {
    ensure!(
        mode & (S_IWGRP | S_IWOTH) == 0,
        "users other than root can write {}; `chmod go-w` it",
        path.display()
    );
    Ok(())
}
