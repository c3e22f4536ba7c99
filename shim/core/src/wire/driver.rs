//! The driver's user-space files, and how the driver hook is to put them into one container.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The usual place of the driver in a container. Engines mount a tmpfs on `/dev`, so a directory
/// there can be made on a read-only root, leaves nothing in the image, and cannot be redirected by
/// the image's symbolic links.
pub const DIR_IN_DEV: &str = "/dev/gpushim";
/// The place of the driver in a container that shares the host's `/dev`.
pub const DIR_IN_ROOT: &str = "/.gpushim";
/// An image that was committed from a container can hold links to either place.
pub const DIRS: [&str; 2] = [DIR_IN_DEV, DIR_IN_ROOT];

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct DriverFiles {
    /// The libraries, grouped by their directory on the host.
    pub libraries: Vec<(PathBuf, Vec<Library>)>,
    pub programs: Vec<PathBuf>,
    /// Files that programs look for at a fixed path, each with that path in the container.
    pub data: Vec<(PathBuf, Content)>,
}

/// A library's file name, and its soname where that differs.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Library(pub String, pub Option<String>);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// The content of this file on the host.
    File(PathBuf),
    Text(String),
}

impl DriverFiles {
    /// Each library, with its directory on the host.
    pub fn libraries(&self) -> impl Iterator<Item = (&Path, &Library)> {
        self.libraries.iter().flat_map(|(dir, files)| files.iter().map(|file| (&**dir, file)))
    }

    pub fn has_data_below(&self, dir: &str) -> bool {
        self.data.iter().any(|(path, _)| path.starts_with(dir))
    }
}

/// The driver's directory in one container, and what goes into it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverMount {
    /// One of `DIRS`.
    pub dir: PathBuf,
    pub version: String,
    pub files: DriverFiles,
    /// The GPUs that EGL and Vulkan should list, as one bit for each minor.
    pub gpu_mask: Option<u64>,
    /// The directories in which the image may keep CUDA's forward-compatibility libraries.
    pub compat_dirs: Vec<PathBuf>,
    /// Links to make in `/dev/dri/by-path`, each with the name of the device node that it points to.
    pub dri_links: Vec<(String, String)>,
    /// `LD_LIBRARY_PATH` names the libraries, so the container can start without the loader's cache.
    pub on_library_path: bool,
}

/// Where the driver's directory keeps the data file that programs look for at `path`.
pub fn data_path(path: &Path) -> PathBuf {
    Path::new("root").join(path.strip_prefix("/").unwrap_or(path))
}
