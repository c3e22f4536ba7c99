//! The directory tree that the driver is installed in: `/`, or the root of a driver container.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_host::log::PassOver;
use gpushim_host::system::rootfs::{Root, path_of};
use gpushim_host::system::trust;

pub struct DriverRoot {
    pub path: PathBuf,
    root: Root,
}

/// A path in the tree at which a part of the driver may be.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub path: PathBuf,
    /// The path is not one of the system's directories, and the administrator has not named it.
    pub is_guess: bool,
}

impl Candidate {
    pub fn known(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), is_guess: false }
    }

    pub fn guess(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), is_guess: true }
    }

    pub fn join(&self, path: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(path), is_guess: self.is_guess }
    }
}

impl DriverRoot {
    pub fn open(path: &Path) -> Result<Self> {
        let root = Root::open(path)
            .with_context(|| format!("cannot open driver_root {}", path.display()))?;
        Ok(Self { path: path.into(), root })
    }

    pub fn is_host(&self) -> bool {
        self.path == Path::new("/")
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

    /// Like `on_host`, but passes over a candidate that is not to be trusted.
    pub fn resolve(&self, candidate: &Candidate) -> Option<PathBuf> {
        let found = self.on_host(&candidate.path)?;
        self.check_trust(candidate)
            .pass_over(format_args!("cannot trust {}", candidate.path.display()))?;
        Some(found)
    }

    /// Fails for a guess that a user other than root can change. A tree other than the host's holds
    /// nothing but a driver, and was trusted as a whole when it was chosen.
    pub fn check_trust(&self, candidate: &Candidate) -> Result<()> {
        if candidate.is_guess && self.is_host() {
            trust::check_root_only(&self.path, &candidate.path)?;
        }
        Ok(())
    }

    /// The directory that holds `file` once its links are followed.
    pub fn real_dir(&self, file: &Candidate) -> Option<Candidate> {
        let (top, real) = (self.on_host(Path::new("/"))?, self.resolve(file)?);
        let dir = real.parent()?.strip_prefix(top).pass_over(real.display())?;
        Some(Candidate { path: Path::new("/").join(dir), is_guess: file.is_guess })
    }
}
