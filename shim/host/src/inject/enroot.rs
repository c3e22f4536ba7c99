//! Installing the driver from an enroot hook, which leaves the mounting to enroot.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpushim_core::apply::enroot::Fstab;
use gpushim_core::wire::driver::DriverMount;
use nix::errno::Errno;

use super::fill::{Mounts, fill};
use crate::system::rootfs::Root;

const READ_ONLY_BIND: &str = "bind,ro,nosuid,nodev,private";

/// Lays the driver out in the empty directory `staging`, and adds the mounts that bring it into `root`.
pub fn install(root: &Path, staging: &Path, driver: DriverMount, fstab: &mut Fstab) -> Result<()> {
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let dir = driver.dir.clone();
    ensure!(
        matches!(image.find_without_links(&dir), Ok(_) | Err(Errno::ENOENT)),
        "{} must not be a link in the image",
        dir.display()
    );
    let Mounts { binds, overmounts } = fill(&image, staging, driver, |_, _| Ok(()))?;
    fstab.add(staging, &dir, "none", &format!("x-create=dir,{READ_ONLY_BIND}"));
    for (source, target) in &binds {
        fstab.add(source, &dir.join(target), "none", READ_ONLY_BIND);
    }
    for overmount in overmounts {
        // In `staging`, a bound file is only an empty mount point, so the host's file is used instead.
        let source = match binds.iter().find(|(_, target)| *target == overmount.source) {
            Some((on_host, _)) => on_host.clone(),
            None => staging.join(overmount.source),
        };
        fstab.add(&source, &overmount.target, "none", READ_ONLY_BIND);
    }
    Ok(())
}
