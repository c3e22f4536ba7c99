//! The driver's user-space files, and how the driver hook is to put them into one container.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The usual place of the driver's directory in a container.
pub const DIR_IN_LIB: &str = "/usr/lib/gpushim";
/// Its place if the root cannot take that mount point. Engines mount a tmpfs on `/dev`, so a directory
/// there needs no write to the root, and cannot be redirected by the image's symbolic links.
pub const DIR_IN_DEV: &str = "/dev/gpushim";
/// Its place if the container has no tmpfs either.
pub const DIR_IN_ROOT: &str = "/.gpushim";

/// The places that an image's links and loader settings may name.
pub const DIRS: [&str; 3] = [DIR_IN_LIB, DIR_IN_DEV, DIR_IN_ROOT];

/// The subdirectory with the libraries' files.
pub const FILES_DIR: &str = "files";
/// The subdirectory with a symbolic link for each name of a library.
pub const LIB_DIR: &str = "lib";
pub const BIN_DIR: &str = "bin";
/// The subdirectory for what differs between containers.
pub const CONTAINER_DIR: &str = "container";

/// A directory that has a copy of the driver has one of these libraries.
pub const CORE_LIBRARIES: [&str; 2] = ["libnvidia-ml.so.1", "libcuda.so.1"];

/// The libraries that programs are linked against, by their development names.
pub const PUBLIC_LIBRARIES: [&str; 8] = [
    "libcuda.so",
    "libnvcuvid.so",
    "libnvidia-encode.so",
    "libnvidia-fbc.so",
    "libnvidia-ml.so",
    "libnvidia-nvvm.so",
    "libnvidia-opticalflow.so",
    "libnvidia-ptxjitcompiler.so",
];

/// The sockets of the driver's daemons.
pub const SOCKETS: [&str; 2] =
    ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// Whether `path` is at or below any place that the driver's directory can have in a container.
pub fn is_in_driver_dir(path: &Path) -> bool {
    path.starts_with(DIR_IN_LIB)
        || path.starts_with(DIR_IN_DEV)
        || path.iter().any(|name| name == ".gpushim")
}

/// What may be written to a container's root filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum RootWrites {
    /// The root is this container's layer. The additions are removed when the container stops.
    UntilStop,
    /// Other containers may share the root, so only additions that can stay for good are made.
    #[default]
    Permanent,
    None,
}

impl RootWrites {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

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
    pub dir: PathBuf,
    /// The host's stored copy of the driver, which is mounted on `dir`. Without one, `dir` is a tmpfs in
    /// which each file is mounted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub store: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "RootWrites::is_default")]
    pub writes: RootWrites,
    /// The library directories in which the image has, or may have, its own copy of the driver.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search_dirs: Vec<PathBuf>,
    /// What the runtime creates in the root for the driver's mounts, each directory before its contents.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount_points: Vec<PathBuf>,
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

/// Whether a data file is one of the small texts that register the driver with a loader.
pub fn is_vendor_file(path: &Path) -> bool {
    path.extension().is_some_and(|kind| ["json", "icd", "conf"].iter().any(|known| kind == *known))
}

/// Where the driver's directory keeps the data file that programs look for at `path`.
pub fn data_path(path: &Path) -> PathBuf {
    Path::new("root").join(path.strip_prefix("/").unwrap_or(path))
}

impl DriverMount {
    /// Whether a link or a cache entry that an earlier start left, and that leads to `path`, may make way
    /// for this start's. In a shared root, a container with the driver in its usual place may need it.
    pub fn may_replace(&self, path: &Path) -> bool {
        let is_needed = path.starts_with(DIR_IN_LIB) && self.dir != Path::new(DIR_IN_LIB);
        is_in_driver_dir(path) && (self.writes == RootWrites::UntilStop || !is_needed)
    }
}
