//! Prefixes: directories other than `/usr` that hold a whole driver, in `lib64`, `bin` and `share`.

use std::env::consts::ARCH;
use std::path::Path;

use super::root::Candidate;

/// NixOS links the driver's libraries and vendor files here from its store.
const NIXOS_DRIVER: &str = "/run/opengl-driver";
/// NixOS's programs come from another directory of its store, and are linked here.
const NIXOS_PROGRAMS: &str = "/run/current-system/sw";
/// The prefixes that hosts use without telling the loader. The second is GKE's.
const WELL_KNOWN: [&str; 3] = ["/usr/local/nvidia", "/home/kubernetes/bin/nvidia", NIXOS_DRIVER];

/// The library directories of the well-known prefixes.
pub fn library_dirs() -> impl Iterator<Item = Candidate> {
    WELL_KNOWN
        .into_iter()
        .flat_map(|prefix| library_subdirs().map(|subdir| Candidate::guess(prefix).join(subdir)))
}

/// The prefixes that belong to the directories in which the driver's libraries were found.
pub fn of(library_dirs: &[Candidate]) -> Vec<Candidate> {
    let mut prefixes = Vec::new();
    for dir in library_dirs {
        let prefix = Candidate::guess(prefix_of(&dir.path));
        if prefix.path == Path::new("/usr") || prefixes.contains(&prefix) {
            continue;
        }
        if prefix.path == Path::new(NIXOS_DRIVER) {
            prefixes.push(Candidate::guess(NIXOS_PROGRAMS));
        }
        prefixes.push(prefix);
    }
    prefixes
}

/// A directory with any other name is its own prefix, as an unpacked installer is.
fn prefix_of(dir: &Path) -> &Path {
    let subdir = library_subdirs().into_iter().find(|subdir| dir.ends_with(subdir));
    let depth = subdir.map_or(0, |subdir| subdir.split('/').count());
    dir.ancestors().nth(depth).unwrap_or(dir)
}

fn library_subdirs() -> [String; 3] {
    ["lib64".into(), format!("lib/{ARCH}-linux-gnu"), "lib".into()]
}
