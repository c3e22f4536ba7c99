//! The container's root filesystem, as it is before the runtime has mounted anything in it.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct RootFacts {
    /// The caller can create files in it.
    pub is_writable: bool,
    /// It is the host's `/`, possibly through a bind mount.
    pub is_hosts_root: bool,
    /// An overlay filesystem is mounted at its path.
    pub is_overlay: bool,
    /// The runtime can create the driver's mount point in `/usr/lib`, and no symbolic link of the
    /// image would lead it elsewhere.
    pub has_plain_lib_dir: bool,
    /// It is `None` if the root does not exist yet, or cannot be read.
    pub image: Option<ImageFacts>,
}

#[derive(Clone, Debug, Default)]
pub struct ImageFacts {
    /// The image has musl's loader and not glibc, which the driver's libraries need.
    pub has_only_musl: bool,
    /// Those of `library_dirs` in which the image has a copy of the driver.
    pub driver_dirs: Vec<PathBuf>,
    /// Those of the directories that the driver's mounts may need that the image lacks.
    pub missing_dirs: Vec<PathBuf>,
}
