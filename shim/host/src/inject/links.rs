//! Symbolic links in the image, at the paths where programs look for the driver.
//!
//! No link has a version in it. A restart therefore adds no new links, and an image that is committed
//! with them works with any driver. A link that cannot be created in the image is skipped.

use std::env::consts::ARCH;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use gpushim_core::wire::driver::{DIRS, DriverMount, Library, data_path};
use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{UnlinkatFlags, symlinkat, unlinkat};

use super::overmount::Overmount;
use crate::log::PassOver;
use crate::system::rootfs::Root;

const FIRMWARE: &str = "/lib/firmware/nvidia";

/// Returns an overmount for each file of the image that is in a link's way. Such a file belongs to
/// another driver, or is an empty mount point that another toolkit left.
pub fn add(image: &Root, driver: &DriverMount) -> Vec<Overmount> {
    // This must come first. It picks a library directory from those that the image has, and linking
    // the X modules below may add one that only the host's distribution uses.
    link_libraries(image, driver);

    let mut wanted: Vec<(PathBuf, PathBuf)> = Vec::new();
    // Login shells and sudo reset PATH, and scripts call /usr/bin/nvidia-smi by its full path.
    for name in driver.files.programs.iter().filter_map(|program| program.file_name()) {
        wanted.push((Path::new("/usr/bin").join(name), Path::new("bin").join(name)));
    }
    let data = driver.files.data.iter().map(|(path, _)| path);
    wanted.extend(
        data.filter(|path| !path.starts_with(FIRMWARE)).map(|path| (path.clone(), data_path(path))),
    );
    // Firmware paths hold the version, so their directory is linked as a whole.
    if driver.files.has_data_below(FIRMWARE) {
        wanted.push((FIRMWARE.into(), data_path(FIRMWARE.as_ref())));
    }

    let mut overmounts = Vec::new();
    for siblings in wanted.chunk_by(|(a, _), (b, _)| a.parent() == b.parent()) {
        let Some(dir) = create_dir(image, &siblings[0].0.with_file_name("")) else { continue };
        for (path, source) in siblings {
            if !link(&dir, path, &driver.dir.join(source))
                && path != Path::new(FIRMWARE)
                && let Some(handle) = image.image_file(path)
            {
                overmounts.push(Overmount { source: source.clone(), target: path.clone(), handle });
            }
        }
    }
    overmounts
}

/// These links are in the container's private `/dev`, and so leave nothing in the image.
pub fn add_for_dri(image: &Root, driver: &DriverMount) -> nix::Result<()> {
    if driver.dri_links.is_empty() {
        return Ok(());
    }
    let dri = image.find_without_links("/dev/dri".as_ref())?;
    mkdirat(&dri, "by-path", Mode::from_bits_truncate(0o755))?;
    for (name, node) in &driver.dri_links {
        symlinkat(&*format!("../{node}"), &dri, &*format!("by-path/{name}"))?;
    }
    Ok(())
}

/// Links for `gcc -lcuda` and for GBM, neither of which reads the loader's cache.
fn link_libraries(image: &Root, driver: &DriverMount) {
    let usual = [format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into()].map(PathBuf::from);
    let has_libc = |path: &&PathBuf| image.image_file(&path.join("libc.so.6")).is_some();
    let mut likeliest_first = usual.iter().filter(has_libc).chain(&usual);
    let Some((path, dir)) =
        likeliest_first.find_map(|path| Some((path, image.image_dir(path).ok()?)))
    else {
        return;
    };
    let lib = driver.dir.join("lib");
    for name in ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"] {
        link(&dir, &path.join(name), &lib.join(name));
    }
    let allocator = "libnvidia-allocator.so.1";
    if driver.files.libraries().any(|(_, Library(_, soname))| soname.as_deref() == Some(allocator))
        && let Some(dir) = create_dir(image, &path.join("gbm"))
    {
        link(&dir, &path.join("gbm/nvidia-drm_gbm.so"), &lib.join(allocator));
    }
}

fn create_dir(image: &Root, path: &Path) -> Option<OwnedFd> {
    image.image_dir_or_create(path).pass_over(format_args!("the image's {}", path.display()))
}

/// Makes `path`, which is in `dir`, a link to `target`. Returns whether it now is one.
fn link(dir: &OwnedFd, path: &Path, target: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let make = || match symlinkat(target, dir, name) {
        Err(Errno::EEXIST) => {
            let old = PathBuf::from(readlinkat(dir, name)?);
            if old == target {
                return Ok(());
            }
            // Only a link from an earlier start is replaced. That start had the driver elsewhere.
            if !DIRS.iter().any(|driver_dir| old.starts_with(driver_dir)) {
                return Err(Errno::EEXIST);
            }
            unlinkat(dir, name, UnlinkatFlags::NoRemoveDir)?;
            symlinkat(target, dir, name)
        }
        made => made,
    };
    make().pass_over(format_args!("cannot link the image's {}", path.display())).is_some()
}
