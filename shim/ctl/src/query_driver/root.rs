//! The directory tree that the driver is installed in: `/`, or the root of a driver container.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_host::log::PassOver;
use gpushim_host::system::rootfs::{Root, path_of};

pub struct DriverRoot {
    pub path: PathBuf,
    root: Root,
}

impl DriverRoot {
    pub fn open(path: &Path) -> Result<Self> {
        let root = Root::open(path)
            .with_context(|| format!("cannot open driver_root {}", path.display()))?;
        Ok(Self { path: path.into(), root })
    }

    /// Resolves `path` inside the tree, absolute links included, and returns its path on the host.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let resolve = || fs::read_link(path_of(&self.root.find(path)?));
        resolve().pass_over(format_args!(
            "cannot find {} in {}",
            path.display(),
            self.path.display()
        ))
    }
}
