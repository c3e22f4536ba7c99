//! Finding the driver's programs.

use std::path::PathBuf;

use super::root::{Candidate, DriverRoot};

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

/// The host paths of the programs that are installed. Those in the driver's `prefixes` come first,
/// because the system's directories may have another driver's.
pub fn find(root: &DriverRoot, prefixes: &[Candidate]) -> Vec<PathBuf> {
    let in_prefixes =
        prefixes.iter().flat_map(|prefix| ["bin", "sbin", ""].map(|dir| prefix.join(dir)));
    let dirs: Vec<_> = in_prefixes.chain(DIRS.map(Candidate::known)).collect();
    let find_one = |name| dirs.iter().find_map(|dir| find_in(root, dir, name));
    PROGRAMS.into_iter().filter_map(find_one).collect()
}

fn find_in(root: &DriverRoot, dir: &Candidate, name: &str) -> Option<PathBuf> {
    let program = dir.join(name);
    // NixOS patches a program to use a loader in its store, which a container does not have. It
    // keeps the original in `origBin`.
    let original = root.real_dir(&program)?.path.with_file_name("origBin").join(name);
    let path = root.resolve(&Candidate::guess(original)).or_else(|| root.resolve(&program))?;
    // A container gets a program under its file name, so a link to another name is no use.
    (path.ends_with(name) && path.is_file()).then_some(path)
}
