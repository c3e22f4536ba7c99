//! A file in the container that must be hidden behind one from the driver's directory.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

pub struct Overmount {
    /// The file to mount, relative to the driver's directory.
    pub source: PathBuf,
    /// The path in the container of the file to hide.
    pub target: PathBuf,
    /// The target, already resolved inside the container's root.
    pub handle: OwnedFd,
}
