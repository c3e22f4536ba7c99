//! Puts the driver into a container. It runs in the container's mount namespace, before the root
//! is switched, so host paths still resolve.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use gpushim_cdi::files::{self, Access};
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, mknod, umask};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use nix::unistd::symlinkat;

use super::image::{Root, path_of};
use super::loader_cache::{self, Entry, LoaderCache};
use crate::plan::DriverMount;

/// Sorts first, so that the driver also wins when the container runs `ldconfig` itself.
const LOADER_CONFIG: &str = "/etc/ld.so.conf.d/000-gpushim.conf";

pub fn install(root: &Path, driver: &DriverMount) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let tmpfs =
        image.find(&driver.dir).with_context(|| format!("cannot find {}", driver.dir.display()))?;
    ensure!(
        fstatfs(&tmpfs)?.filesystem_type() == TMPFS_MAGIC,
        "{} is not our tmpfs",
        driver.dir.display()
    );
    // From here on a relative path is one in the tmpfs, which only we have written to.
    env::set_current_dir(path_of(&tmpfs))?;

    let libraries = fill(driver)?;
    let registered = register(&image, driver, &libraries);
    if !driver.on_library_path {
        registered.context(
            "cannot add the driver to the image's /etc/ld.so.cache; /etc must be a folder of the image",
        )?;
    }
    seal(&tmpfs).context("cannot make the driver's files read-only")?;

    // A login shell and sudo set PATH anew, and scripts name /usr/bin/nvidia-smi outright.
    for program in &driver.files.programs {
        let name = file_name(program)?;
        expose(
            &image,
            &driver.dir,
            &Path::new("bin").join(name),
            &Path::new("/usr/bin").join(name),
        )?;
    }
    Ok(())
}

/// Binds the host's files and makes their links. Returns every name that a library is loaded by.
fn fill(driver: &DriverMount) -> Result<Vec<&OsStr>> {
    let bind = |source: &Path, dir: &str| {
        let target = Path::new(dir).join(file_name(source)?);
        mknod(&target, SFlag::S_IFREG, Mode::empty(), 0)
            .and_then(|()| bind(source, &target))
            .with_context(|| {
                format!("cannot mount {}; run `gpushimctl discover`", source.display())
            })
    };
    fs::create_dir("lib")?;
    fs::create_dir("bin")?;
    let mut names = Vec::new();
    for library in &driver.files.libraries {
        bind(&library.path, "lib")?;
        let name = file_name(&library.path)?;
        names.push(name);
        for link in &library.links {
            symlink(name, Path::new("lib").join(link))?;
            names.push(link.as_ref());
        }
    }
    driver.files.programs.iter().try_for_each(|program| bind(program, "bin"))?;
    Ok(names)
}

fn register(image: &Root, driver: &DriverMount, libraries: &[&OsStr]) -> Result<()> {
    let lib = driver.dir.join("lib");
    let paths: Vec<PathBuf> = libraries.iter().map(|name| lib.join(name)).collect();
    let cache_path = Path::new(loader_cache::PATH);
    let old = image.read_own(cache_path, loader_cache::MAX_BYTES)?.unwrap_or_default();
    let mut cache = LoaderCache::parse(&old).unwrap_or_default();
    // An earlier start's entries may be another driver's.
    cache.entries.retain(|entry| {
        !DriverMount::DIRS.iter().any(|dir| {
            entry.path.strip_prefix(dir.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"))
        })
    });
    let ours = libraries.iter().zip(&paths);
    cache.prefer(
        ours.map(|(name, path)| Entry::native(name.as_bytes(), path.as_os_str().as_bytes())),
    );

    let new = cache.to_bytes();
    if new != old
        && let Err(error) = write_into(image, cache_path, &new)
    {
        // A mounted cache makes `ldconfig` fail inside, so it is for an unwritable image only.
        let target = image.own_file(cache_path).ok_or(error)?;
        fs::write("ld.so.cache", new)?;
        bind(Path::new("ld.so.cache"), &path_of(&target))?;
        return Ok(());
    }

    let config_path = Path::new(LOADER_CONFIG);
    let config = [lib.as_os_str().as_bytes(), b"\n"].concat();
    let has_ldconfig = image.own_file(Path::new("/etc/ld.so.conf")).is_some();
    if has_ldconfig && image.read_own(config_path, 4096).ok().flatten().as_ref() != Some(&config) {
        // Only a later `ldconfig` reads this, so the container can start without it.
        let _ = write_into(image, config_path, &config);
    }
    Ok(())
}

fn write_into(image: &Root, path: &Path, content: &[u8]) -> Result<()> {
    let dir = image.make_own_dir(path.parent().context("no folder")?)?;
    Ok(files::replace_in(dir, file_name(path)?, content, Access::PUBLIC)?)
}

/// Makes `inner`, in the tmpfs, appear at `path`, where the image allows it.
fn expose(image: &Root, tmpfs_dir: &Path, inner: &Path, path: &Path) -> Result<()> {
    let Ok(dir) = image.own_dir(path.parent().context("no folder")?) else { return Ok(()) };
    if symlinkat(&tmpfs_dir.join(inner), dir, file_name(path)?).is_ok() {
        return Ok(());
    }
    // The image's own copy belongs to another driver, or is the empty file that a mount left.
    match image.own_file(path) {
        Some(own) => {
            bind(inner, &path_of(&own)).with_context(|| format!("cannot mount {}", path.display()))
        }
        None => Ok(()),
    }
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
}

/// Makes the tmpfs and every bind in it read-only in one call, where remounts would take one each.
fn seal(tmpfs: &OwnedFd) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and the size is that of the struct pointed at.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tmpfs.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    Errno::result(status)?;
    Ok(())
}

fn file_name(path: &Path) -> Result<&OsStr> {
    path.file_name().with_context(|| format!("{} names no file", path.display()))
}
