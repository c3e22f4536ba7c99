//! The directories in which a container's programs look for libraries.

use std::path::PathBuf;

use crate::vendor::cuda_compat;

const MULTIARCH: &str = if cfg!(target_arch = "aarch64") {
    "aarch64-linux-gnu"
} else if cfg!(target_arch = "powerpc64") {
    "powerpc64le-linux-gnu"
} else {
    "x86_64-linux-gnu"
};
const MAX_FROM_VARIABLE: usize = 64;

/// The directories that glibc's loader searches with no cache and no search path. Debian's come first,
/// then Red Hat's, and then those of distributions that have neither.
pub fn default_dirs() -> [PathBuf; 6] {
    let multiarch = format!("lib/{MULTIARCH}");
    let dirs = [
        &format!("/usr/{multiarch}"),
        &format!("/{multiarch}"),
        "/usr/lib64",
        "/lib64",
        "/usr/lib",
        "/lib",
    ];
    dirs.map(PathBuf::from)
}

/// The default directories and those on `LD_LIBRARY_PATH`, except for CUDA's compat directories.
pub fn all(library_path: Option<&str>) -> Vec<PathBuf> {
    let listed = library_path.unwrap_or_default().split(':');
    let listed = listed.filter(|dir| dir.starts_with('/') && !cuda_compat::is_compat_dir(dir));
    let mut dirs = default_dirs().to_vec();
    for dir in listed.take(MAX_FROM_VARIABLE).map(PathBuf::from) {
        if !dirs.contains(&dir) {
            dirs.push(dir);
        }
    }
    dirs
}
