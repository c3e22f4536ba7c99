//! Links at the paths where programs look for the driver. None holds a version, so a restart adds
//! no more, and an image that keeps them works with any driver. Each is made where the image allows.

use std::env::consts::ARCH;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

use super::Cover;
use crate::node::nvidia::Library;
use crate::plan::DriverMount;
use crate::rootfs::Root;

const FIRMWARE: &str = "/lib/firmware/nvidia";

/// Returns the image's own files that are in the way. They belong to another driver, or are the
/// empty files that another toolkit's mounts left.
pub fn add(image: &Root, driver: &DriverMount) -> Vec<Cover> {
    // First, as an X module's folder would make an image look like the host's distribution.
    link_libraries(image, driver);
    let mut covers = Vec::new();
    let mut expose = |dir: &OwnedFd, path: PathBuf, inner: PathBuf| {
        if !link(dir, &path, &driver.dir.join(&inner)) {
            covers.extend(image.own_file(&path).map(|handle| Cover { inner, path, handle }));
        }
    };
    // A login shell and sudo set PATH anew, and scripts name /usr/bin/nvidia-smi outright.
    let bin = Path::new("/usr/bin");
    if let Ok(dir) = image.make_own_dir(bin) {
        for name in driver.files.programs.iter().filter_map(|program| program.file_name()) {
            expose(&dir, bin.join(name), Path::new("bin").join(name));
        }
    }
    let (firmware, others): (Vec<_>, Vec<_>) =
        driver.files.data.iter().map(|(path, _)| path).partition(|path| path.starts_with(FIRMWARE));
    for paths in others.chunk_by(|a, b| a.parent() == b.parent()) {
        if let Some(Ok(dir)) = paths[0].parent().map(|dir| image.make_own_dir(dir)) {
            paths.iter().for_each(|path| expose(&dir, path.into(), DriverMount::inner(path)));
        }
    }
    if !firmware.is_empty()
        && let Ok(dir) = image.make_own_dir("/lib/firmware".as_ref())
    {
        link(&dir, FIRMWARE.as_ref(), &driver.dir.join(DriverMount::inner(FIRMWARE.as_ref())));
    }
    covers
}

/// For `gcc -lcuda`, and for GBM, neither of which reads the loader's cache.
fn link_libraries(image: &Root, driver: &DriverMount) {
    let usual = [format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into()].map(PathBuf::from);
    let has_libc = |path: &&PathBuf| image.own_file(&path.join("libc.so.6")).is_some();
    let mut likeliest_first = usual.iter().filter(has_libc).chain(&usual);
    let Some((path, dir)) =
        likeliest_first.find_map(|path| Some((path, image.own_dir(path).ok()?)))
    else {
        return;
    };
    let lib = driver.dir.join("lib");
    for name in ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"] {
        link(&dir, name.as_ref(), &lib.join(name));
    }
    let allocator = "libnvidia-allocator.so.1";
    if driver.files.libraries().any(|(_, Library(_, soname))| soname.as_deref() == Some(allocator))
        && let Ok(dir) = image.make_own_dir(&path.join("gbm"))
    {
        link(&dir, "nvidia-drm_gbm.so".as_ref(), &lib.join(allocator));
    }
}

/// These are in the container's own `/dev`, and so leave nothing in the image.
pub fn add_for_dri(image: &Root, driver: &DriverMount) -> nix::Result<()> {
    if driver.dri_links.is_empty() {
        return Ok(());
    }
    let dri = image.find_direct("/dev/dri".as_ref())?;
    mkdirat(&dri, "by-path", Mode::from_bits_truncate(0o755))?;
    let mut links = driver.dri_links.iter();
    links.try_for_each(|(name, node)| {
        symlinkat(&*format!("../{node}"), &dri, &*format!("by-path/{name}"))
    })
}

/// Whether `path`, which is in `dir`, now leads to `target`.
fn link(dir: &OwnedFd, path: &Path, target: &Path) -> bool {
    let Some(name) = path.file_name() else { return false };
    let made = symlinkat(target, dir, name);
    if made != Err(Errno::EEXIST) {
        return made.is_ok();
    }
    let Ok(old) = readlinkat(dir, name).map(PathBuf::from) else { return false };
    // An earlier start may have had the driver in its other place.
    old == target
        || DriverMount::DIRS.iter().any(|ours| old.starts_with(ours))
            && unlinkat(dir, name, UnlinkatFlags::NoRemoveDir).is_ok()
            && symlinkat(target, dir, name).is_ok()
}
