//! Making the image's dynamic loader find the driver, both now and after the container runs `ldconfig`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_core::loader_cache::{self, Entry, LoaderCache};
use gpushim_core::wire::driver::{DIRS, DriverMount};

use super::overmount::Overmount;
use crate::log::PassOver;
use crate::system::replace::{Access, replace, sweep};
use crate::system::rootfs::{Root, path_of};

const MAIN_CONFIG: &str = "/etc/ld.so.conf";
/// This name sorts before the `00-compat` and `000_cuda` files of CUDA's images.
const DRIVER_CONFIG: &str = "/etc/ld.so.conf.d/0-gpushim.conf";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// `libraries` are relative to the driver's directory. Returns an overmount for the loader's cache if
/// the image cannot be written.
pub fn register(
    image: &Root,
    driver: &DriverMount,
    libraries: &[PathBuf],
) -> Result<Option<Overmount>> {
    // Only a later `ldconfig` reads the configuration, so the container can start without it.
    let is_first_start = configure(image, DRIVER_CONFIG, &[&driver.dir.join("lib")])
        .pass_over(MAIN_CONFIG)
        == Some(true);
    // Listing a directory of many layers is slow, and only an earlier start can have left a temporary
    // file there.
    if !is_first_start {
        sweep_in(image, "/etc");
    }

    let path = Path::new(loader_cache::PATH);
    let old = image.read_image_file(path, loader_cache::MAX_BYTES)?.unwrap_or_default();
    let mut cache = LoaderCache::parse(&old).unwrap_or_default();
    // The entries from an earlier start may be for another driver.
    cache.entries.retain(|entry| !is_in_driver_dir(entry.path));
    let paths: Vec<PathBuf> = libraries.iter().map(|library| driver.dir.join(library)).collect();
    cache.prefer(paths.iter().filter_map(|path| {
        Some(Entry::native(path.file_name()?.as_bytes(), path.as_os_str().as_bytes()))
    }));

    let new = cache.to_bytes();
    if new != old
        && let Err(error) = write_into(image, path, &new)
    {
        // Mounting over the cache is the last resort, because it makes `ldconfig` fail.
        tracing::debug!("mounting over {}, which cannot be written: {error:#}", path.display());
        let handle = image.image_file(path).ok_or(error)?;
        fs::write("ld.so.cache", new)?;
        return Ok(Some(Overmount { source: "ld.so.cache".into(), target: path.into(), handle }));
    }
    Ok(None)
}

fn is_in_driver_dir(path: &[u8]) -> bool {
    DIRS.iter()
        .any(|dir| path.strip_prefix(dir.as_bytes()).is_some_and(|rest| rest.starts_with(b"/")))
}

/// Lists `dirs` in the file `config`, so that `ldconfig` searches them first. Returns true if this has
/// added `config` to the image.
pub(super) fn configure(image: &Root, config: &str, dirs: &[&Path]) -> Result<bool> {
    let main = image.read_image_file(MAIN_CONFIG.as_ref(), MAX_CONFIG_BYTES)?;
    if main.is_none() && image.image_file("/sbin/ldconfig".as_ref()).is_none() {
        return Ok(false);
    }
    let wanted: Vec<u8> =
        dirs.iter().flat_map(|dir| [dir.as_os_str().as_bytes(), b"\n"].concat()).collect();
    let old = image.read_image_file(config.as_ref(), MAX_CONFIG_BYTES).pass_over(config).flatten();
    if old.as_ref() != Some(&wanted) {
        sweep_in(image, "/etc/ld.so.conf.d");
        write_into(image, config.as_ref(), &wanted)?;
    }
    let main = main.unwrap_or_default();
    if !starts_with_config(&main, config) {
        let include = format!("include {config}\n");
        write_into(image, MAIN_CONFIG.as_ref(), &[include.as_bytes(), &main].concat())?;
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

pub(super) fn sweep_in(image: &Root, dir: &str) {
    if let Some(dir) = image.image_dir(dir.as_ref()).pass_over(format_args!("the image's {dir}")) {
        sweep(&path_of(&dir));
    }
}

pub(super) fn write_into(image: &Root, path: &Path, content: &[u8]) -> Result<()> {
    let (dir, name) = path.parent().zip(path.file_name()).context("the path has no directory")?;
    let dir = image.image_dir_or_create(dir)?;
    Ok(replace(&path_of(&dir).join(name), content, Access::PUBLIC)?)
}
