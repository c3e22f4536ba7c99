//! Installing the driver from the hook of a generated CDI spec, which is the first to see the container.

use std::path::Path;

use anyhow::{Context, Result, bail};
use gpushim_core::container::Container;
use gpushim_core::plan::catalog::fit_to_container;
use gpushim_core::wire::driver::DriverMount;
use nix::mount::{MsFlags, mount};

use super::editor::Editor;
use super::runtime;
use crate::log::PassOver;
use crate::probe;
use crate::system::rootfs::{Root, path_of};

/// The runtime must already have mounted the driver's directory at `driver.dir`.
pub fn install(container: &Container, mut driver: DriverMount) -> Result<()> {
    // The stored copy of the spec's driver can outlast its module.
    if let Some(loaded) = probe::nvidia::procfs::version()
        && loaded != driver.version
    {
        bail!(
            "the CDI spec is for driver {}, but {loaded} is loaded; run `gpushimctl generate` again",
            driver.version
        );
    }
    if let Some(dir) = fit_to_container(&mut driver, container, &probe::root::read(container))
        && mount_again(&container.root, &driver, dir).pass_over(dir.display()).is_some()
    {
        driver.dir = dir.into();
    }
    runtime::install(&container.root, &driver)
        .context("if the driver has changed, run `gpushimctl generate` again")
}

/// The spec's mount is not moved, because CRIU can only restore a bind of a mount that the bundle lists.
fn mount_again(root: &Path, driver: &DriverMount, dir: &Path) -> Result<()> {
    let image = Root::open(root)?;
    let source = image.find_without_links(&driver.dir)?;
    let target = Editor::new(&image, driver.writes).dir(dir)?;
    let none = None::<&str>;
    Ok(mount(Some(&path_of(&source)), &path_of(&target), none, MsFlags::MS_BIND, none)?)
}
