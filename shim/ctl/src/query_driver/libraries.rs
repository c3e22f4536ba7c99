//! Finding the driver's libraries.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use gpushim_core::loader_cache;
use gpushim_core::loader_cache::LoaderCache;
use gpushim_core::vendor::cuda_compat;
use gpushim_core::wire::driver::{CORE_LIBRARIES, Library};
use gpushim_host::driver_store;
use gpushim_host::log::PassOver;
use gpushim_host::probe::nvidia::{driver_root, procfs};
use gpushim_host::system::elf;
use gpushim_host::system::files::names_in;
use tracing::debug;

use super::prefixes;
use super::root::{Candidate, DriverRoot};

pub const NVML: &str = "libnvidia-ml.so.1";
/// Libraries that come with the driver, but whose names do not end in the driver's version.
const SEPARATELY_VERSIONED: [&str; 3] =
    ["libnvidia-egl-", "libnvidia-nvvm70.so.", "libnvidia-api.so."];

/// Libraries, grouped by their directory on the host.
type ByDirectory = Vec<(PathBuf, Vec<Library>)>;

/// The directories in a driver root that may contain the driver's libraries.
pub struct SearchPath<'a> {
    root: &'a DriverRoot,
    dirs: Vec<Candidate>,
}

impl<'a> SearchPath<'a> {
    pub fn of(root: &'a DriverRoot) -> Self {
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let debian = format!("{multiarch}/nvidia/current");
        let usual = ["/usr/lib64", &multiarch, &debian, "/usr/lib", "/lib64", "/lib", "/"];
        let cached = dirs_in_loader_cache(root).unwrap_or_default().into_iter();
        let mut dirs: Vec<_> =
            cached.chain(usual.map(PathBuf::from)).map(Candidate::known).collect();
        if root.is_host() {
            dirs.extend(prefixes::library_dirs());
        }
        let paths: Vec<_> = dirs.iter().map(|dir| &dir.path).collect();
        debug!("the library search path in {} is {paths:?}", root.path.display());
        Self { root, dirs }
    }

    /// The host path of the 64-bit library called `name`. A copy of the loaded module's version is
    /// preferred, because a host can have another driver left in an earlier directory.
    pub fn find(&self, name: &str) -> Result<PathBuf> {
        let copies: Vec<_> =
            self.dirs.iter().filter_map(|dir| self.library(&dir.join(name))).collect();
        let loaded = procfs::version();
        let is_loaded = |path: &Path| loaded.as_ref().is_some_and(|v| has_version(path, v));
        if let Some(path) = copies.iter().find(|path| is_loaded(path)) {
            return Ok(path.clone());
        }
        self.check_none_distrusted(name, |path| copies.is_empty() || is_loaded(path))?;
        copies.into_iter().next().with_context(|| {
            format!(
                "{name} is not under {}; install the driver's libraries, or set driver_root",
                self.root.path.display()
            )
        })
    }

    /// Fails unless the host's NVML and CUDA library are those of driver `version`, and no other version
    /// has been unpacked beside them since that one was stored.
    pub fn check_installed(&self, version: &str) -> Result<()> {
        let nvml = self.find(NVML)?;
        // The file of a driver that was copied without its links does not show a version.
        ensure!(has_version(&nvml, version) || nvml.ends_with(NVML), "NVML is {}", nvml.display());
        let (_, mut dirs) = self.driver_libraries(version)?;
        dirs.dedup();
        let stored_at = driver_store::stored_at(version);
        for path in dirs.iter().flat_map(|dir| names_in(dir).into_iter().map(|name| dir.join(name)))
        {
            let is_newer = || stored_at.is_some() && changed_at(&path) > stored_at;
            ensure!(
                !(is_of_another_driver(&path, version) && is_newer()),
                "{} is new",
                path.display()
            );
        }
        Ok(())
    }

    /// The host paths of those of the directories that exist.
    pub fn dirs_on_host(&self) -> Vec<PathBuf> {
        self.dirs.iter().filter_map(|dir| self.root.on_host(&dir.path)).collect()
    }

    /// Fails with the reason why a useful copy of `name` was passed over, if one was.
    fn check_none_distrusted(&self, name: &str, is_useful: impl Fn(&Path) -> bool) -> Result<()> {
        for file in self.dirs.iter().map(|dir| dir.join(name)) {
            if self.root.on_host(&file.path).is_some_and(|path| is_useful(&path)) {
                let context = || format!("cannot trust {}", file.path.display());
                self.root.check_trust(&file).with_context(context)?;
            }
        }
        if self.root.is_host() {
            driver_root::operator_has_driver().context("cannot trust the GPU Operator's driver")?;
        }
        Ok(())
    }

    /// The host path of `file`, if it is a 64-bit library.
    fn library(&self, file: &Candidate) -> Option<PathBuf> {
        self.root.resolve(file).filter(|path| read_soname(path).is_some())
    }

    /// The prefixes in which the rest of driver `version` may be.
    pub fn prefixes(&self, version: &str) -> Vec<Candidate> {
        prefixes::of(&self.dirs_of_core_libraries(version))
    }

    /// Returns the libraries of driver `version`, and every directory that has a copy of one.
    pub fn driver_libraries(&self, version: &str) -> Result<(ByDirectory, Vec<PathBuf>)> {
        let suffix = format!(".so.{version}");
        let mut by_name = BTreeMap::new();
        let mut dirs = Vec::new();
        for path in self.driver_files(version) {
            // A library goes by its file's name, and not by a link's. `read_soname` rejects 32-bit
            // libraries.
            if let (Some(dir), Some(name)) =
                (path.parent(), path.file_name().and_then(OsStr::to_str))
                && is_driver_library(name, &suffix)
                && let Some(soname) = read_soname(&path)
            {
                by_name.entry(name.to_owned()).or_insert((dir.to_owned(), soname));
                dirs.push(dir.to_owned());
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

    /// The host paths of the files that are named like libraries of driver `version`. Links are
    /// followed, because on NixOS they lead to several directories of the store.
    fn driver_files(&self, version: &str) -> Vec<PathBuf> {
        let suffix = format!(".so.{version}");
        let mut dirs = self.dirs_of_core_libraries(version);
        dirs.extend(self.dirs.iter().filter(|dir| !dir.is_guess).cloned());
        let (mut listed, mut files) = (Vec::new(), Vec::new());
        for dir in dirs.into_iter().flat_map(|dir| [dir.clone(), dir.join("vdpau")]) {
            if let Some(on_host) = self.root.resolve(&dir)
                && !listed.contains(&on_host)
            {
                debug!("looking for the driver's libraries in {}", on_host.display());
                let mut names = names_in(&on_host);
                names.retain(|name| is_driver_library(name, &suffix));
                files.extend(names.iter().filter_map(|name| self.root.resolve(&dir.join(name))));
                listed.push(on_host);
            }
        }
        files
    }

    /// Each directory that has a core library of driver `version`, after the directory that really
    /// holds the file. On Debian only a chain of `update-alternatives` links leads to that one.
    fn dirs_of_core_libraries(&self, version: &str) -> Vec<Candidate> {
        let mut dirs = Vec::new();
        // In a driver that was copied without its links, only the full name shows the version.
        let versioned_cuda = format!("libcuda.so.{version}");
        for name in CORE_LIBRARIES.into_iter().chain([&*versioned_cuda]) {
            for dir in &self.dirs {
                let file = dir.join(name);
                if self.library(&file).is_some_and(|path| has_version(&path, version)) {
                    dirs.extend(self.root.real_dir(&file));
                    dirs.push(dir.clone());
                }
            }
        }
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

fn is_of_another_driver(library: &Path, version: &str) -> bool {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    let other = ["libcuda.so.", "libnvidia-ml.so."].iter().find_map(|stem| name.strip_prefix(stem));
    other.is_some_and(|other| other != version && cuda_compat::numbers(other).len() > 1)
}

/// A package sets a file's modification time to that of its build, so only this shows an install.
fn changed_at(path: &Path) -> Option<SystemTime> {
    let file = path.symlink_metadata().ok()?;
    Some(
        UNIX_EPOCH
            + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?),
    )
}

fn has_version(library: &Path, version: &str) -> bool {
    library.as_os_str().as_bytes().ends_with(format!(".so.{version}").as_bytes())
}

fn is_driver_library(name: &str, version_suffix: &str) -> bool {
    (name.starts_with("lib") && name.ends_with(version_suffix))
        || SEPARATELY_VERSIONED.iter().any(|prefix| name.starts_with(prefix))
}

/// Returns `None` unless `path` is a 64-bit library, and `Some(None)` if it has no soname.
fn read_soname(path: &Path) -> Option<Option<String>> {
    elf::soname(path).pass_over(format_args!("cannot use {} as a library", path.display()))
}
