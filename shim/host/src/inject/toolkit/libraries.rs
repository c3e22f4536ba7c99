//! `update-ldcache` and `enable-cuda-compat`: what `ldconfig` would do for the libraries that a spec
//! has mounted, and for the image's compat libraries where they suit the driver.

use std::cmp::Reverse;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::HookStage;
use gpushim_core::container::Container;
use gpushim_core::loader_cache::{self, Entry, LoaderCache};
use gpushim_core::vendor::cuda_compat::numbers;
use gpushim_core::wire::driver::RootWrites;
use gpushim_core::wire::toolkit_hook::Task;

use super::writable::Writable;
use crate::inject::editor::Editor;
use crate::inject::{compat, loader};
use crate::log::PassOver;
use crate::system::elf;
use crate::system::files::is_same_file;
use crate::system::rootfs::{Root, path_of};

/// This name sorts after that of gpushim's own driver, and before those of CUDA's images.
const CONFIG: &str = "/etc/ld.so.conf.d/0-gpushim_cdi.conf";
const MAX_DIR_ENTRIES: usize = 100_000;

/// A name that the loader is asked for, and the path that it then opens.
type CacheEntry = (String, PathBuf);

/// Each call does the work of all such hooks in the bundle. The result therefore depends neither on
/// their order, nor on a file that an earlier start has left in the image.
pub fn register(
    image: &Root,
    writable: &Writable,
    task: &Task,
    container: &Container,
) -> Result<()> {
    let hooks = container.bundle.hooks.at(HookStage::CreateContainer).iter();
    let others = hooks.filter_map(|hook| Task::parse_call(&hook.args)?.pass_over("a hook"));
    let (mut compat_dir, mut dirs) = (None, Vec::new());
    for task in others.chain([task.clone()]) {
        match task {
            Task::UpdateLdcache(more) => dirs.extend(more),
            Task::EnableCudaCompat { dir, driver_version } => {
                compat_dir = compat::find_in(image, &dir, &driver_version).map(|_| dir);
            }
            _ => {}
        }
    }
    dirs.sort();
    dirs.dedup();

    let mut entries = Vec::new();
    if let Some(dir) = &compat_dir {
        entries.extend(link_sonames(image, writable, dir, |_| true)?);
    }
    for dir in &dirs {
        // The image's libraries are in its cache already, in the order that the image wants.
        let is_mounted = |path: &Path| image.image_file(path).is_none();
        entries.extend(link_sonames(image, writable, dir, is_mounted)?);
    }

    // `ldconfig` searches the C library's directory anyway. If that came first, it would hide the
    // image's libraries in directories such as /usr/local/lib.
    dirs.retain(|dir| image.image_file(&dir.join("libc.so.6")).is_none());
    let dirs: Vec<PathBuf> = compat_dir.into_iter().chain(dirs).collect();
    let editor = &Editor::new(image, RootWrites::Permanent);
    // Only a later `ldconfig` reads the configuration, so the container can start without it.
    loader::configure(editor, CONFIG, &dirs).pass_over(CONFIG);
    add_to_cache(editor, &entries).context(
        "cannot add the driver to the image's /etc/ld.so.cache; it must be a regular file of at most \
         16 MiB, and /etc must be a writable directory inside the image",
    )
}

/// Links the soname of each wanted library in `dir` to that library, and returns their entries.
fn link_sonames(
    image: &Root,
    writable: &Writable,
    dir: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<Vec<CacheEntry>> {
    let mut entries: Vec<CacheEntry> = Vec::new();
    for (name, soname) in libraries_in(image, dir, is_wanted).unwrap_or_default() {
        if entries.iter().any(|(other, _)| *other == soname) {
            continue;
        }
        let (file, link) = (dir.join(&name), dir.join(&soname));
        // Like `ldconfig`, this replaces only a link.
        if !has_file(image, dir, &soname) {
            writable.link(&link, name.as_ref())?;
        }
        let leads_to_file = |path: &Path| match (image.find(path), image.find(&file)) {
            (Ok(a), Ok(b)) => is_same_file(path_of(&a), path_of(&b)),
            _ => false,
        };
        // Programs also open a library by its development name, where a spec has linked that.
        if let Some((stem, _)) = soname.split_once(".so.") {
            let name = format!("{stem}.so");
            if leads_to_file(&dir.join(&name)) {
                entries.push((name.clone(), dir.join(name)));
            }
        }
        // No link can be made in a directory that is mounted as a whole.
        let path = if leads_to_file(&link) { link } else { file };
        entries.push((soname, path));
    }
    Ok(entries)
}

/// The file name and the soname of each wanted library in `dir`, with the highest version first.
fn libraries_in(
    image: &Root,
    dir: &Path,
    is_wanted: impl Fn(&Path) -> bool,
) -> Option<Vec<(String, String)>> {
    let handle = image.find(dir).pass_over(dir.display())?;
    let opened = Root::open(&path_of(&handle)).pass_over(dir.display())?;
    let soname_of = |name: &str| {
        // A link could lead to a file in /proc, which the hook must not read with its privileges.
        let file = opened.find_without_links(name.as_ref()).pass_over(name)?;
        let path = Some(path_of(&file)).filter(|path| path.is_file())?;
        let soname = elf::soname(&path).pass_over(name)?.unwrap_or_else(|| name.into());
        is_library_name(&soname).then_some(soname)
    };
    let entries = fs::read_dir(path_of(&handle)).pass_over(dir.display())?.take(MAX_DIR_ENTRIES);
    let files =
        entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    let mut libraries: Vec<_> = files
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| is_library_name(name) && is_wanted(&dir.join(name)))
        .filter_map(|name| soname_of(&name).map(|soname| (name, soname)))
        .collect();
    libraries.sort_by_cached_key(|(name, _)| {
        (Reverse(name.split_once(".so.").map(|(_, version)| numbers(version))), name.clone())
    });
    Some(libraries)
}

/// Whether `dir` has something of that name that is not a link.
fn has_file(image: &Root, dir: &Path, name: &str) -> bool {
    let metadata = |dir| fs::symlink_metadata(path_of(&dir).join(name));
    image.find(dir).is_ok_and(|dir| metadata(dir).is_ok_and(|found| !found.is_symlink()))
}

fn is_library_name(name: &str) -> bool {
    name.starts_with("lib") && name.contains(".so") && !name.contains('/')
}

fn add_to_cache(editor: &Editor, entries: &[CacheEntry]) -> Result<()> {
    let image = editor.image;
    let path = Path::new(loader_cache::PATH);
    let old = image.read_image_file(path, loader_cache::MAX_BYTES)?.unwrap_or_default();
    let mut cache = LoaderCache::parse(&old).unwrap_or_default();
    let entries = entries.iter();
    let added: Vec<_> = entries
        .map(|(name, path)| Entry::native(name.as_bytes(), path.as_os_str().as_bytes()))
        .collect();
    cache.entries.retain(|entry| !added.contains(entry));
    cache.prefer(added);
    let new = cache.to_bytes();
    if new != old {
        loader::sweep_in(image, "/etc");
        editor.write(path, &new, false)?;
    }
    Ok(())
}
