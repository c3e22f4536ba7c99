//! Filling the driver's directory and editing the image, which a runtime's hook and enroot's share.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::driver::{Content, DriverMount};
use nix::sys::stat::{Mode, umask};

use super::layout::Layout;
use super::overmount::Overmount;
use super::{compat, links, loader, parallel};
use crate::log::PassOver;
use crate::probe::nvidia::procfs;
use crate::system::files::attribute;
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
    driver.files.data.extend(driver.gpu_mask.map(gpu_profile));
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
            mask_parameters(image).map(Vec::from_iter)
        },
    ])?;
    Ok(Mounts { overmounts, binds: layout.binds })
}

/// EGL and Vulkan list every GPU that the kernel has, unless an application profile masks some.
fn gpu_profile(mask: u64) -> (PathBuf, Content) {
    let profile = serde_json::json!({
        "profiles": [{ "name": "gpushim", "settings": ["EGLVisibleDGPUDevices", mask] }],
        "rules": [{ "pattern": [], "profile": "gpushim" }],
    });
    let path = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";
    (path.into(), Content::Text(profile.to_string()))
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

/// While the module's parameters allow it, the driver's libraries create a device node for every GPU of
/// the host. The container is shown a copy that forbids that.
fn mask_parameters(image: &Root) -> Result<Option<Overmount>> {
    const ALLOWED: &str = "ModifyDeviceFiles: 1";
    let target = Path::new(procfs::DIR).join("params");
    let Some(handle) = image.find_without_links(&target).pass_over(target.display()) else {
        return Ok(None);
    };
    let Some(text) = attribute(&target).filter(|text| text.contains(ALLOWED)) else {
        return Ok(None);
    };
    fs::write("params", text.replace(ALLOWED, "ModifyDeviceFiles: 0") + "\n")?;
    Ok(Some(Overmount { source: "params".into(), target, handle }))
}
