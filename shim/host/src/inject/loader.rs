//! Making the image's dynamic loader find the driver, both now and after the container runs `ldconfig`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use gpushim_core::container::library_dirs;
use gpushim_core::loader_cache::{self, Entry, LoaderCache};
use gpushim_core::vendor::cuda_compat;
use gpushim_core::wire::driver::{
    CONTAINER_DIR, CORE_LIBRARIES, DIRS, DriverMount, LIB_DIR, RootWrites, is_in_driver_dir,
};
use gpushim_core::wire::image::{original_of, with_original};

use super::editor::Editor;
use super::overmount::Overmount;
use crate::log::PassOver;
use crate::system::replace::sweep;
use crate::system::rootfs::{Root, path_of};

pub const MAIN_CONFIG: &str = "/etc/ld.so.conf";
/// This name sorts before the `00-compat` and `000_cuda` files of CUDA's images.
pub const DRIVER_CONFIG: &str = "/etc/ld.so.conf.d/0-gpushim.conf";
pub const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// A hostile image's cache could list any number.
const MAX_DRIVER_DIRS: usize = 16;

#[derive(Default)]
pub struct Registered {
    /// For the loader's cache, if the image's cannot or must not be written.
    pub overmount: Option<Overmount>,
    /// The directories in which the image's cache lists a driver of the image's own.
    pub driver_dirs: Vec<PathBuf>,
}

/// `libraries` are paths in the container. `redirect` tries to make one of the image's own libraries give
/// the driver's, and says whether it has.
pub fn register(
    editor: &Editor,
    driver: &DriverMount,
    libraries: &[PathBuf],
    mut redirect: impl FnMut(&Path) -> bool,
) -> Result<Registered> {
    let image = editor.image;
    // Only a later `ldconfig` reads the configuration, so the container can start without it.
    let dirs = DIRS.map(|dir| Path::new(dir).join(LIB_DIR));
    let is_first_start = configure(editor, DRIVER_CONFIG, &dirs).pass_over(MAIN_CONFIG);

    let path = Path::new(loader_cache::PATH);
    let on_disk = image.read_image_file(path, loader_cache::MAX_BYTES)?;
    let is_new = on_disk.is_none();
    let on_disk = on_disk.unwrap_or_default();
    let original = original_of(&on_disk).unwrap_or(&on_disk);
    let mut cache = LoaderCache::parse(original).unwrap_or_default();

    let driver_dirs = driver_dirs(&cache);

    let names: HashSet<&[u8]> =
        libraries.iter().filter_map(|path| Some(path.file_name()?.as_bytes())).collect();
    // The loader tries only the first entry for a name, and then its default directories. An entry of
    // gpushim's that stayed in the root would hide the root's own library in any other directory.
    let (mut left_first, mut would_harm) = (HashSet::new(), false);
    for entry in
        cache.entries.iter().filter(|entry| entry.is_native() && names.contains(entry.name))
    {
        let path = path_in(entry);
        if is_in_driver_dir(path) {
            would_harm |= !driver.may_replace(path);
        } else if !left_first.contains(entry.name) && is_outside_default_dirs(image, path) {
            if redirect(path) {
                left_first.insert(entry.name);
            } else {
                would_harm |= !editor.is_temporary() && !is_compat(path);
            }
        }
    }
    // In a shared root, a container with another version of the driver may need its entries. A layer
    // drops them once no container on the host has that version.
    let is_for_other_version = |entry: &Entry| {
        path_in(entry).starts_with(&driver.dir)
            && !names.contains(entry.name)
            && (!editor.is_temporary() || is_of_stored_driver(entry, driver))
    };
    if original.len() < on_disk.len() {
        let earlier = LoaderCache::parse(&on_disk).unwrap_or_default().entries.into_iter();
        cache.prefer(earlier.filter(is_for_other_version));
    }
    cache.entries.retain(|entry| !is_in_driver_dir(path_in(entry)) || is_for_other_version(entry));
    cache.prefer(libraries.iter().filter_map(|path| {
        let name = path.file_name()?.as_bytes();
        (!left_first.contains(name)).then(|| Entry::native(name, path.as_os_str().as_bytes()))
    }));

    let new = if editor.is_temporary() {
        with_original(cache.to_bytes(), original)
    } else {
        cache.to_bytes()
    };
    let written = if would_harm {
        Err(anyhow!("others may depend on its entries"))
    } else if new == on_disk {
        Ok(())
    } else {
        // Listing a directory of many layers is slow, and only an earlier start can have left a
        // temporary file there.
        if is_first_start == Some(false) && driver.writes != RootWrites::None {
            sweep_in(image, "/etc");
        }
        editor.write(path, &new, is_new)
    };
    let Err(error) = written else { return Ok(Registered { overmount: None, driver_dirs }) };
    // Mounting over the cache is the last resort, because it makes `ldconfig` fail.
    tracing::debug!("mounting over {}, which is not written: {error:#}", path.display());
    let handle = image.image_file(path).ok_or(error)?;
    let source = Path::new(CONTAINER_DIR).join("ld.so.cache");
    fs::write(&source, new)?;
    Ok(Registered {
        overmount: Some(Overmount { source, target: path.into(), handle }),
        driver_dirs,
    })
}

fn is_of_stored_driver(entry: &Entry, driver: &DriverMount) -> bool {
    let name = String::from_utf8_lossy(entry.name);
    // The name comes from the image, so only a plain version may become a path on the host.
    let version = name.split_once(".so.").map(|(_, version)| version);
    let version = version.filter(|version| !cuda_compat::numbers(version).is_empty());
    driver
        .store
        .as_ref()
        .zip(version)
        .is_some_and(|(store, version)| store.with_file_name(version).exists())
}

fn driver_dirs(cache: &LoaderCache) -> Vec<PathBuf> {
    let is_core = |entry: &&Entry| {
        entry.is_native() && CORE_LIBRARIES.iter().any(|name| name.as_bytes() == entry.name)
    };
    let dirs = cache.entries.iter().filter(is_core).filter_map(|entry| path_in(entry).parent());
    let dirs = dirs.filter(|dir| !is_in_driver_dir(dir) && !is_compat(dir));
    dirs.take(MAX_DRIVER_DIRS).map(PathBuf::from).collect()
}

pub fn path_in<'a>(entry: &Entry<'a>) -> &'a Path {
    OsStr::from_bytes(entry.path).as_ref()
}

pub fn include_line(config: &str) -> String {
    format!("include {config}\n")
}

fn is_outside_default_dirs(image: &Root, library: &Path) -> bool {
    !library_dirs::default_dirs().contains(&library.with_file_name(""))
        && image.image_file(library).is_some()
}

fn is_compat(path: &Path) -> bool {
    cuda_compat::is_compat_dir(&path.to_string_lossy())
}

/// Lists `dirs` in the file `config`, so that `ldconfig` searches those of them that exist first.
/// Returns true if this has added `config` to the image.
pub fn configure(editor: &Editor, config: &str, dirs: &[PathBuf]) -> Result<bool> {
    let image = editor.image;
    let main = image.read_image_file(MAIN_CONFIG.as_ref(), MAX_CONFIG_BYTES)?;
    if main.is_none() && image.image_file("/sbin/ldconfig".as_ref()).is_none() {
        return Ok(false);
    }
    let wanted: Vec<u8> =
        dirs.iter().flat_map(|dir| [dir.as_os_str().as_bytes(), b"\n"].concat()).collect();
    let old = image.read_image_file(config.as_ref(), MAX_CONFIG_BYTES).pass_over(config).flatten();
    if old.as_ref() != Some(&wanted) {
        editor.write(config.as_ref(), &wanted, false)?;
        sweep_in(image, "/etc/ld.so.conf.d");
    }
    let is_new = main.is_none();
    let main = main.unwrap_or_default();
    if !starts_with_config(&main, config) {
        editor.write(
            MAIN_CONFIG.as_ref(),
            &[include_line(config).as_bytes(), &main].concat(),
            is_new,
        )?;
    }
    Ok(old.is_none())
}

/// This is true of Debian's and Red Hat's `ld.so.conf`, which start by including `ld.so.conf.d`.
fn starts_with_config(main: &[u8], config: &str) -> bool {
    let mut lines = main.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with(b"#")).unwrap_or_default();
    first.starts_with(b"include")
        && (first.ends_with(b"ld.so.conf.d/*.conf") || first.ends_with(config.as_bytes()))
}

pub fn sweep_in(image: &Root, dir: &str) {
    if let Some(dir) = image.image_dir(dir.as_ref()).pass_over(format_args!("the image's {dir}")) {
        sweep(&path_of(&dir));
    }
}
