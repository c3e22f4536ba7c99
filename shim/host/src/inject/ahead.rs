//! Making the image's additions before the runtime runs, where the driver hook cannot make them.
//!
//! Some runtimes keep the hook from writing the root. At a restore no hook runs: CRIU restores the hook's
//! mounts, but their mount points were taken out of the layer when the container stopped.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_core::wire::driver::DriverMount;
use nix::sys::stat::{Mode, umask};

use super::fill::fill;
use super::shared_root;
use crate::state;
use crate::system::files::create_dir;
use crate::system::replace::temporary_files;
use crate::system::rootfs::Root;

pub fn add_to_image(root: &Path, driver: &DriverMount) -> Result<()> {
    let _lock = shared_root::lock_for_start(root, driver);
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    // These links are in the container's /dev, which does not exist yet.
    let driver = DriverMount { dri_links: Vec::new(), ..driver.clone() };
    // What `fill` writes for the container alone is discarded, as the hook or CRIU provides it.
    let state_dir = state::dir()?;
    create_dir(&state_dir, 0o755)?;
    let staging = temporary_files().tempdir_in(state_dir)?;

    // `fill` changes both of these, which the low-level runtime is about to inherit.
    let (working_dir, mask) = (env::current_dir()?, umask(Mode::empty()));
    let filled = fill(&image, staging.path(), &driver);
    umask(mask);
    env::set_current_dir(working_dir)?;
    filled.map(drop)
}
