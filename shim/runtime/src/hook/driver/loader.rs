//! Making the image's dynamic loader find the driver, now and after the container runs `ldconfig`.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::files::{self, Access};

use super::Cover;
use crate::plan::DriverMount;
use crate::rootfs::Root;
use crate::rootfs::loader_cache::{self, Entry, LoaderCache};

const CONFIG: &str = "/etc/ld.so.conf";
/// Sorts before the `00-compat` and `000_cuda` files of CUDA's images.
const OWN_CONFIG: &str = "/etc/ld.so.conf.d/0-gpushim.conf";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// `libraries` are paths in the driver's folder.
pub fn register(
    image: &Root,
    driver: &DriverMount,
    libraries: &[PathBuf],
) -> Result<Option<Cover>> {
    // Only a later `ldconfig` reads this, so the container can start without it.
    let is_first_start = configure(image, &driver.dir.join("lib")).unwrap_or(false);
    // Listing a folder of many layers is slow, and only an earlier start can have left a draft.
    if !is_first_start {
        let _ = image.own_dir("/etc".as_ref()).map(files::sweep);
    }

    let path = Path::new(loader_cache::PATH);
    let old = image.read_own(path, loader_cache::MAX_BYTES)?.unwrap_or_default();
    let mut cache = LoaderCache::parse(&old).unwrap_or_default();
    // An earlier start's entries may be another driver's.
    cache.entries.retain(|entry| {
        !DriverMount::DIRS.iter().any(|dir| {
            entry.path.strip_prefix(dir.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
        })
    });
    let paths: Vec<PathBuf> = libraries.iter().map(|inner| driver.dir.join(inner)).collect();
    cache.prefer(paths.iter().filter_map(|path| {
        Some(Entry::native(path.file_name()?.as_bytes(), path.as_os_str().as_bytes()))
    }));

    let new = cache.to_bytes();
    if new != old
        && let Err(error) = write_into(image, path, &new)
    {
        // A mounted cache makes `ldconfig` fail inside, so it is for an unwritable image only.
        let handle = image.own_file(path).ok_or(error)?;
        fs::write("ld.so.cache", new)?;
        return Ok(Some(Cover { inner: "ld.so.cache".into(), path: path.into(), handle }));
    }
    Ok(None)
}

/// Returns whether our file is new to the image.
fn configure(image: &Root, lib: &Path) -> Result<bool> {
    let main = image.read_own(CONFIG.as_ref(), MAX_CONFIG_BYTES)?;
    if main.is_none() && image.own_file("/sbin/ldconfig".as_ref()).is_none() {
        return Ok(false);
    }
    let own = [lib.as_os_str().as_bytes(), b"\n"].concat();
    let old = image.read_own(OWN_CONFIG.as_ref(), MAX_CONFIG_BYTES).ok().flatten();
    if old.as_ref() != Some(&own) {
        let _ = image.own_dir("/etc/ld.so.conf.d".as_ref()).map(files::sweep);
        write_into(image, OWN_CONFIG.as_ref(), &own)?;
    }
    // The folder that is named first wins. Debian's and Red Hat's files start with ours already.
    let main = main.unwrap_or_default();
    let mut lines = main.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    let first = lines.find(|line| !line.is_empty() && !line.starts_with(b"#")).unwrap_or_default();
    let includes_ours = first.starts_with(b"include")
        && (first.ends_with(b"ld.so.conf.d/*.conf") || first.ends_with(OWN_CONFIG.as_bytes()));
    if !includes_ours {
        write_into(
            image,
            CONFIG.as_ref(),
            &[format!("include {OWN_CONFIG}\n").as_bytes(), &main].concat(),
        )?;
    }
    Ok(old.is_none())
}

fn write_into(image: &Root, path: &Path, content: &[u8]) -> Result<()> {
    let (dir, name) = path.parent().zip(path.file_name()).context("no folder")?;
    Ok(files::replace_in(image.make_own_dir(dir)?, name, content, Access::PUBLIC)?)
}
