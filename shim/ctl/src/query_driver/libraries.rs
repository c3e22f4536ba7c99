//! Finding the driver's libraries.

use std::collections::{BTreeMap, HashSet};
use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpushim_core::loader_cache;
use gpushim_core::loader_cache::LoaderCache;
use gpushim_core::wire::driver::Library;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;
use tracing::debug;

use super::root::DriverRoot;
use super::soname;

pub const NVML: &str = "libnvidia-ml.so.1";
/// Every driver has these two libraries, and the rest are in the same directories.
const CORE_LIBRARIES: [&str; 2] = [NVML, "libcuda.so.1"];
/// Libraries that come with the driver, but whose names do not end in the driver's version.
const SEPARATELY_VERSIONED: [&str; 3] =
    ["libnvidia-egl-", "libnvidia-nvvm70.so.", "libnvidia-api.so."];

/// Libraries, grouped by their directory on the host.
type ByDirectory = Vec<(PathBuf, Vec<Library>)>;

/// The directories in a driver root that may contain the driver's libraries.
pub struct SearchPath<'a> {
    root: &'a DriverRoot,
    dirs: Vec<PathBuf>,
}

impl<'a> SearchPath<'a> {
    pub fn of(root: &'a DriverRoot) -> Self {
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let debian = format!("{multiarch}/nvidia/current");
        let usual = ["/usr/lib64", &multiarch, &debian, "/usr/lib", "/lib64", "/lib", "/"];
        let mut dirs = dirs_in_loader_cache(root).unwrap_or_default();
        dirs.extend(usual.map(PathBuf::from));
        debug!("the library search path in {} is {dirs:?}", root.path.display());
        Self { root, dirs }
    }

    /// The host path of the first 64-bit library called `name`.
    pub fn find(&self, name: &str) -> Result<PathBuf> {
        self.find_all(name).next().with_context(|| {
            format!(
                "{name} is not under {}; install the driver's libraries, or set driver_root",
                self.root.path.display()
            )
        })
    }

    fn find_all(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let paths = self.dirs.iter().filter_map(move |dir| self.root.on_host(&dir.join(name)));
        paths.filter(|path| read_soname(path).is_some())
    }

    /// Returns the libraries of driver `version`, and every directory that has a copy of one.
    pub fn driver_libraries(&self, version: &str) -> Result<(ByDirectory, Vec<PathBuf>)> {
        let suffix = format!(".so.{version}");
        let mut by_name = BTreeMap::new();
        let mut dirs = Vec::new();
        for dir in self.host_dirs().into_iter().flat_map(|dir| [dir.clone(), dir.join("vdpau")]) {
            debug!("looking for the driver's libraries in {}", dir.display());
            for name in names_in(&dir) {
                let path = dir.join(&name);
                // Links are skipped because their targets are found too. `read_soname` rejects
                // 32-bit libraries.
                if is_driver_library(&name, &suffix)
                    && !path.is_symlink()
                    && let Some(soname) = read_soname(&path)
                {
                    by_name.entry(name).or_insert((dir.clone(), soname));
                    dirs.push(dir.clone());
                }
            }
        }
        ensure!(
            by_name.contains_key(&format!("libcuda{suffix}")),
            "libcuda{suffix} is not under {}; install the driver's CUDA library",
            self.root.path.display()
        );

        let mut by_dir: BTreeMap<PathBuf, Vec<Library>> = BTreeMap::new();
        for (name, (dir, soname)) in by_name {
            // The soname becomes the name of a link beside the library, so it must not be a path.
            let soname = soname.filter(|soname| *soname != name && !soname.contains('/'));
            by_dir.entry(dir).or_default().push(Library(name, soname));
        }
        Ok((by_dir.into_iter().collect(), dirs))
    }

    /// The directories to list, as host paths. The core libraries' real directories come first,
    /// because on Debian only a chain of `update-alternatives` links leads to them.
    fn host_dirs(&self) -> Vec<PathBuf> {
        let core_libraries = CORE_LIBRARIES.into_iter().flat_map(|name| self.find_all(name));
        let mut dirs: Vec<_> =
            core_libraries.filter_map(|path| path.parent().map(PathBuf::from)).collect();
        dirs.extend(self.dirs.iter().filter_map(|dir| self.root.on_host(dir)));
        let mut seen = HashSet::new();
        dirs.retain(|dir| seen.insert(dir.clone()));
        dirs
    }
}

/// The directories in which the root's `ld.so.cache` has a core library.
fn dirs_in_loader_cache(root: &DriverRoot) -> Option<Vec<PathBuf>> {
    let path = root.on_host(Path::new(loader_cache::PATH))?;
    let bytes = fs::read(&path).pass_over(format_args!("cannot read {}", path.display()))?;
    let Some(cache) = LoaderCache::parse(&bytes) else {
        debug!("cannot parse {}", path.display());
        return None;
    };
    let mut dirs = Vec::new();
    for entry in &cache.entries {
        if entry.is_native() && CORE_LIBRARIES.iter().any(|name| name.as_bytes() == entry.name) {
            dirs.extend(Path::new(OsStr::from_bytes(entry.path)).parent().map(PathBuf::from));
        }
    }
    Some(dirs)
}

fn is_driver_library(name: &str, version_suffix: &str) -> bool {
    (name.starts_with("lib") && name.ends_with(version_suffix))
        || SEPARATELY_VERSIONED.iter().any(|prefix| name.starts_with(prefix))
}

/// Returns `None` unless `path` is a 64-bit library, and `Some(None)` if it has no soname.
fn read_soname(path: &Path) -> Option<Option<String>> {
    soname::read(path).pass_over(format_args!("cannot use {} as a library", path.display()))
}
