//! Finding the driver's programs.

use std::path::{Path, PathBuf};

use super::root::DriverRoot;

const PROGRAMS: [&str; 8] = [
    "nvidia-smi",
    "nvidia-xconfig",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];
const DIRS: [&str; 7] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin", "/"];

/// The host paths of the programs that are installed.
pub fn find(root: &DriverRoot) -> Vec<PathBuf> {
    let find_one = |name: &str| {
        let mut candidates = DIRS.iter().filter_map(|dir| root.on_host(&Path::new(dir).join(name)));
        // A container gets a program under its file name, so a link to another name is no use.
        candidates.find(|path| path.ends_with(name))
    };
    PROGRAMS.into_iter().filter_map(find_one).collect()
}
