//! Filling the driver's directory and editing the image. Both the OCI hook and the enroot hook use
//! this.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::driver::DriverMount;
use nix::sys::stat::{Mode, umask};

use super::layout::Layout;
use super::overmount::Overmount;
use super::{compat, hide_gpus, links, loader, parallel};
use crate::log::PassOver;
use crate::system::rootfs::Root;

/// The mounts that complete the driver's directory.
pub struct Mounts {
    /// Each file on the host, with the empty file in the directory that it must be mounted on.
    pub binds: Vec<(PathBuf, PathBuf)>,
    pub overmounts: Vec<Overmount>,
}

/// Lays the driver out in `dir`, and makes the image's programs find it there. `bind` is called for each
/// of `Mounts::binds`. This changes the working directory to `dir`.
pub fn fill(
    image: &Root,
    dir: &Path,
    mut driver: DriverMount,
    bind: fn(&Path, &Path) -> Result<()>,
) -> Result<Mounts> {
    driver.files.data.extend(driver.gpu_mask.map(hide_gpus::gpu_profile));
    let driver = &driver;
    let programs = &driver.files.programs;
    ensure!(programs.iter().all(|program| program.file_name().is_some()), "a program has no name");
    umask(Mode::from_bits_truncate(0o022));
    env::set_current_dir(dir)?;

    let layout = Layout::of(driver, compat::find(image, driver).as_ref());
    // The slowest jobs come first. No two of them write the same file.
    let overmounts = parallel::run(&[
        &|| Ok(links::add(image, driver)),
        &|| {
            layout.create()?;
            for (source, target) in &layout.binds {
                bind(source, target)?;
            }
            Ok(Vec::new())
        },
        &|| register_libraries(image, driver, &layout.libraries).map(Vec::from_iter),
        &|| {
            links::add_for_dri(image, driver).pass_over("cannot make /dev/dri/by-path");
            hide_gpus::mask_parameters(image).map(Vec::from_iter)
        },
    ])?;
    Ok(Mounts { overmounts, binds: layout.binds })
}

fn register_libraries(
    image: &Root,
    driver: &DriverMount,
    libraries: &[PathBuf],
) -> Result<Option<Overmount>> {
    let registered = loader::register(image, driver, libraries).context(
        "cannot add the driver to the image's /etc/ld.so.cache; it must be a regular file of at most \
         16 MiB, and /etc must be a directory inside the image",
    );
    if driver.on_library_path {
        return Ok(registered.pass_over("relying on LD_LIBRARY_PATH").flatten());
    }
    registered
}
