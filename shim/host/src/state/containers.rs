//! The state files of the containers that gpushim has edited.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::state::{ContainerState, StateLocation};
use nix::libc::O_NONBLOCK;
use nix::unistd::geteuid;

use super::dir::dir;
use crate::log::PassOver;
use crate::runtime_state::RuntimeState;
use crate::system::files::{create_dir, discard, names_in};
use crate::system::replace::{Access, replace, sweep};

/// The state of the containers under one runtime `--root`.
pub struct ContainerStore {
    pub location: StateLocation,
}

impl ContainerStore {
    pub fn under(runtime_root: Option<&Path>) -> Result<Self> {
        let root = runtime_root.map(std::path::absolute).transpose()?;
        Ok(Self { location: StateLocation::new(dir()?, root.as_deref()) })
    }

    /// The state of all the caller's containers, under any `--root`.
    pub fn all(&self) -> Vec<ContainerState> {
        let paths = names_in(self.dir()).into_iter().map(|name| self.dir().join(name));
        paths.filter_map(|path| read(&path).pass_over(path.display())?).collect()
    }

    pub fn has(&self, id: &str) -> bool {
        self.path(id).exists()
    }

    pub fn read(&self, id: &str) -> Result<Option<ContainerState>> {
        let path = self.path(id);
        read(&path).with_context(|| {
            format!("cannot read {}, which says what the container has; restart it", path.display())
        })
    }

    pub fn write(&self, state: &ContainerState) -> Result<()> {
        create_dir(&self.dir(), 0o700)?;
        replace(&self.path(&state.id), &serde_json::to_vec(state)?, Access::PRIVATE)
            .with_context(|| format!("cannot write to {}", self.dir().display()))
    }

    pub fn remove(&self, id: &str) {
        discard(&self.path(id));
    }

    /// Removes the state of containers that are gone with their bundle. A `create` that fails early never runs its
    /// poststop hook, and so leaves its state behind.
    ///
    /// Only the few files that sort after `stopped_id`'s are checked. Otherwise, stopping all of a
    /// host's containers would take time in proportion to the square of their number.
    pub fn remove_abandoned(&self, stopped_id: &str) {
        const FILES_CHECKED: usize = 16;
        sweep(&self.dir());
        let mut names = names_in(self.dir());
        names.retain(|name| name.starts_with(&self.location.scope));
        let stopped = self.location.key(stopped_id);
        let (before, after) = names.split_at(names.partition_point(|name| *name < stopped));
        for name in after.iter().chain(before).take(FILES_CHECKED) {
            let path = self.dir().join(name);
            if let Some(Some(state)) = read(&path).pass_over(path.display())
                && state.config.try_exists().is_ok_and(|exists| !exists)
                && RuntimeState::find(&state.id, state.runtime_root.as_deref(), None).is_none()
            {
                discard(&path);
            }
        }
    }

    fn dir(&self) -> PathBuf {
        self.location.state_dir.join("containers")
    }

    fn path(&self, id: &str) -> PathBuf {
        self.dir().join(self.location.key(id))
    }
}

fn read(path: &Path) -> Result<Option<ContainerState>> {
    let mut file = match OpenOptions::new().read(true).custom_flags(O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    // The directory that a hook names may have been removed since, and made again by another user.
    ensure!(file.metadata()?.uid() == geteuid().as_raw(), "it belongs to another user");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    ContainerState::parse(&bytes).map(Some)
}
