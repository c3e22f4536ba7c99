//! Finding the driver's other files: X modules, firmware, and the "vendor files" that register the
//! driver with OpenCL, Vulkan, EGL and X.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use gpushim_core::wire::driver::Content;
use gpushim_host::system::files::{attribute, names_in};

use super::root::{Candidate, DriverRoot};
use super::vendor_file;

/// The directories below which a system keeps vendor files.
const SYSTEM_DIRS: [&str; 4] = ["/etc", "/usr/local/share", "/usr/share", "/"];
/// The same within a driver's prefix. GKE has them directly in the prefix.
const PREFIX_DIRS: [&str; 3] = ["etc", "share", ""];

/// The files that tell OpenCL, Vulkan, X, EGL and OptiX about the driver. Each row has the base
/// directory in a container, the directory below it, and a word that the file's name must contain.
const VENDOR_FILES: [(&str, &str, &str); 7] = [
    ("/etc", "OpenCL/vendors", "nvidia"),
    ("/etc", "vulkan/icd.d", "nvidia"),
    ("/etc", "vulkan/implicit_layer.d", "nvidia"),
    ("/usr/share", "X11/xorg.conf.d", "nvidia"),
    ("/usr/share", "egl/egl_external_platform.d", "nvidia"),
    ("/usr/share", "glvnd/egl_vendor.d", "nvidia"),
    ("/usr/share", "nvidia", "nvoptix.bin"),
];

const GLX_MODULE: &str = "libglxserver_nvidia.so";

/// Returns the files of driver `version`, sorted by their path in a container.
pub fn find(root: &DriverRoot, prefixes: &[Candidate], version: &str) -> Vec<(PathBuf, Content)> {
    let mut search = Search { root, prefixes, version, found: BTreeMap::new() };
    search.vendor_files();
    search.x_modules();
    search.firmware();
    search.found.into_iter().collect()
}

struct Search<'a> {
    root: &'a DriverRoot,
    prefixes: &'a [Candidate],
    version: &'a str,
    /// The files by their path in a container. The first file found for a path wins.
    found: BTreeMap<PathBuf, Content>,
}

impl Search<'_> {
    fn vendor_files(&mut self) {
        let mut host_bases = self.in_prefixes(&PREFIX_DIRS);
        host_bases.extend(SYSTEM_DIRS.map(Candidate::known));
        for (base, dir, word) in VENDOR_FILES {
            // Red Hat also installs a Vulkan file for 32-bit programs, with i686 in its name.
            let is_wanted = |name: &str| name.contains(word) && !name.contains("i686");
            let to = Path::new(base).join(dir);
            for host_base in &host_bases {
                self.add(&host_base.join(dir), &to, is_wanted);
            }
        }
    }

    fn x_modules(&mut self) {
        let versioned_glx = self.versioned_glx_module();
        let modules: [(&str, &[&str]); 2] =
            [("drivers", &["nvidia_drv.so"]), ("extensions", &[&versioned_glx, GLX_MODULE])];
        for (kind, names) in modules {
            let is_wanted = |name: &str| names.contains(&name);
            let standard_dir = Path::new("/usr/lib/xorg/modules").join(kind);
            let host_dirs = [
                PathBuf::from(format!("/usr/lib64/xorg/modules/{kind}")),
                PathBuf::from(format!("/usr/lib/{ARCH}-linux-gnu/nvidia/xorg")),
                standard_dir.clone(),
            ];
            for dir in self.in_prefixes(&["lib64/xorg/modules", "lib/xorg/modules"]) {
                self.add(&dir.join(kind), &standard_dir, is_wanted);
            }
            for dir in host_dirs.map(Candidate::known) {
                self.add(&dir, &standard_dir, is_wanted);
                // The driver's X configuration may name the host's path, so add the module there.
                self.add(&dir, &dir.path, is_wanted);
            }
        }
    }

    /// Searches the same directories as the kernel's firmware loader, in the same order, and then
    /// the driver's prefixes.
    fn firmware(&mut self) {
        let custom_dir = attribute("/sys/module/firmware_class/parameters/path");
        let mut dirs: Vec<_> = custom_dir.into_iter().filter(|dir| !dir.is_empty()).collect();
        let release = attribute("/proc/sys/kernel/osrelease").unwrap_or_default();
        for dir in ["/lib/firmware/updates", "/lib/firmware"] {
            dirs.extend([format!("{dir}/{release}"), dir.into()]);
        }
        let subdir = Path::new("nvidia").join(self.version);
        let to = Path::new("/lib/firmware").join(&subdir);
        let in_prefixes = self.in_prefixes(&["firmware", "lib/firmware"]);
        for dir in dirs.into_iter().map(Candidate::known).chain(in_prefixes) {
            self.add(&dir.join(&subdir), &to, |name| name.starts_with("gsp"));
        }
    }

    fn in_prefixes(&self, dirs: &[&str]) -> Vec<Candidate> {
        self.prefixes.iter().flat_map(|prefix| dirs.iter().map(|dir| prefix.join(dir))).collect()
    }

    /// Adds the wanted files in the driver root's directory `from` to `to` in the container.
    fn add(&mut self, from: &Candidate, to: &Path, is_wanted: impl Fn(&str) -> bool) {
        let Some(dir) = self.root.resolve(from) else { return };
        for name in names_in(dir) {
            if is_wanted(&name)
                && let Some(file) = self.root.resolve(&from.join(&name))
                && file.is_file()
            {
                // X loads the GLX module by its plain name, which also stays valid across upgrades.
                let name = if name == self.versioned_glx_module() { GLX_MODULE } else { &name };
                self.found.entry(to.join(name)).or_insert_with(|| vendor_file::content(file));
            }
        }
    }

    fn versioned_glx_module(&self) -> String {
        format!("{GLX_MODULE}.{}", self.version)
    }
}
