//! The driver's libraries and programs.

use std::collections::{BTreeMap, HashSet};
use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::ElfStream;
use elf::abi::{DT_SONAME, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use elf::file::Class;
use gpushim::node::nvidia::{DriverFiles, Library};
use gpushim::rootfs::loader_cache::{self, LoaderCache};
use gpushim::rootfs::{Root, path_of};
use gpushim::sys::names_in;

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
const PROGRAM_DIRS: [&str; 7] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/bin", "/sbin", "/"];

/// Libraries that come with the driver under a version of their own.
const OWN_VERSION_PREFIXES: [&str; 3] =
    ["libnvidia-egl-", "libnvidia-nvvm70.so.", "libnvidia-api.so."];

/// The tree that holds the driver. An absolute link in it leads within it.
pub struct DriverRoot {
    path: PathBuf,
    root: Root,
    library_dirs: Vec<PathBuf>,
}

impl DriverRoot {
    pub fn open(path: &Path) -> Result<Self> {
        let root = Root::open(path)
            .with_context(|| format!("cannot open driver_root {}", path.display()))?;
        let mut this = Self { path: path.into(), root, library_dirs: Vec::new() };

        let cache =
            this.on_host(Path::new(loader_cache::PATH)).and_then(|cache| fs::read(cache).ok());
        let cache = LoaderCache::parse(cache.as_deref().unwrap_or_default()).unwrap_or_default();
        let ours = cache.entries.iter().filter(|entry| {
            entry.is_native() && [&b"libnvidia-ml.so.1"[..], b"libcuda.so.1"].contains(&entry.name)
        });
        let cached = ours.filter_map(|entry| Path::new(OsStr::from_bytes(entry.path)).parent());
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let usual = [
            "/usr/lib64",
            &multiarch,
            &format!("{multiarch}/nvidia/current"),
            "/usr/lib",
            "/lib64",
            "/lib",
            "/",
        ]
        .map(PathBuf::from);
        this.library_dirs = cached.map(PathBuf::from).chain(usual).collect();
        Ok(this)
    }

    /// The file that `path` leads to in the root, as the host names it.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        fs::read_link(path_of(&self.root.find(path).ok()?)).ok()
    }

    fn libraries_named(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let found = self.library_dirs.iter().filter_map(move |dir| self.on_host(&dir.join(name)));
        found.filter(|path| soname(path).is_ok())
    }

    pub fn library(&self, name: &str) -> Result<PathBuf> {
        self.libraries_named(name).next().with_context(|| {
            format!(
                "{name} is not under {}; install the driver's libraries, or set driver_root",
                self.path.display()
            )
        })
    }

    /// The files of driver `version`, and the folders that they are in.
    pub fn files(&self, version: &str) -> Result<(DriverFiles, Vec<PathBuf>)> {
        let suffix = format!(".so.{version}");
        // Debian reaches the real folder through its alternatives, so the links are followed.
        let anchors = ["libnvidia-ml.so.1", "libcuda.so.1"].map(|name| self.libraries_named(name));
        let real_dirs =
            anchors.into_iter().flatten().filter_map(|file| Some(file.parent()?.to_owned()));
        let mut dirs: Vec<PathBuf> =
            real_dirs.chain(self.library_dirs.iter().filter_map(|dir| self.on_host(dir))).collect();
        let mut seen = HashSet::new();
        dirs.retain(|dir| seen.insert(dir.clone()));

        let mut found = BTreeMap::new();
        let mut watched = Vec::new();
        for dir in dirs.iter().flat_map(|dir| [dir.clone(), dir.join("vdpau")]) {
            let is_ours = |name: &String| {
                name.starts_with("lib")
                    && (name.ends_with(&suffix)
                        || OWN_VERSION_PREFIXES.iter().any(|p| name.starts_with(p)))
            };
            for name in names_in(&dir).into_iter().filter(is_ours) {
                let path = dir.join(&name);
                // A link is another name of a file that is found by its own, and 32-bit ones fail.
                if let (false, Ok(soname)) = (path.is_symlink(), soname(&path)) {
                    found.entry(name).or_insert((dir.clone(), soname));
                    watched.push(dir.clone());
                }
            }
        }
        ensure!(
            found.contains_key(&format!("libcuda{suffix}")),
            "libcuda{suffix} is not under {}; install the driver's CUDA library",
            self.path.display()
        );

        let mut libraries: BTreeMap<PathBuf, Vec<Library>> = BTreeMap::new();
        for (name, (dir, soname)) in found {
            let soname = soname.filter(|soname| *soname != name && !soname.contains('/'));
            libraries.entry(dir).or_default().push(Library(name, soname));
        }
        let program = |name: &&str| {
            PROGRAM_DIRS.iter().find_map(|dir| {
                self.on_host(&Path::new(dir).join(name)).filter(|path| path.ends_with(name))
            })
        };
        let programs: Vec<PathBuf> = PROGRAMS.iter().filter_map(program).collect();
        watched.extend(programs.iter().filter_map(|program| Some(program.parent()?.to_owned())));
        watched.extend(self.on_host(Path::new(PROGRAM_DIRS[0])));
        watched.sort();
        watched.dedup();
        let (libraries, data) = (libraries.into_iter().collect(), super::data::find(self, version));
        Ok((DriverFiles { libraries, programs, data }, watched))
    }
}

/// Fails for anything but a 64-bit ELF file.
fn soname(path: &Path) -> Result<Option<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path)?)?;
    ensure!(elf.ehdr.class == Class::ELF64, "not 64-bit");
    let offset =
        elf.dynamic()?.and_then(|table| table.iter().find(|entry| entry.d_tag == DT_SONAME));
    let sections = elf.section_headers();
    let dynamic = sections.iter().find(|section| section.sh_type == SHT_DYNAMIC);
    let strings = dynamic.and_then(|section| sections.get(section.sh_link as usize)).copied();
    let (Some(offset), Some(strings)) = (offset, strings) else { return Ok(None) };
    Ok(Some(elf.section_data_as_strtab(&strings)?.get(offset.d_val() as usize)?.to_owned()))
}
