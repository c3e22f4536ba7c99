//! Doing the work of the CDI hooks of NVIDIA's toolkit. The spec has already mounted the driver's
//! files. Like gpushim's own hook, these run in the container's mount namespace before the root is
//! switched.

mod devices;
mod libraries;
mod writable;

use anyhow::{Context, Result};
use gpushim_core::container::Container;
use gpushim_core::request::requirements;
use gpushim_core::wire::toolkit_hook::Task;
use nix::sys::stat::{Mode, umask};

use self::writable::Writable;
use crate::system::files::is_same_file;
use crate::system::rootfs::Root;

/// `container` must hold the bundle as the runtime has read it, with gpushim's edits.
pub fn carry_out(task: &Task, container: &Container) -> Result<()> {
    let root = &container.root;
    if is_same_file(root, "/") {
        tracing::warn!("the hook is skipped, as the container's root is the host's");
        return Ok(());
    }
    umask(Mode::from_bits_truncate(0o022));
    let image = &Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let writable = &Writable::of(image, container);
    match task {
        Task::CreateSymlinks(links) => {
            links.iter().try_for_each(|link| writable.link(&link.path, &link.target))
        }
        Task::UpdateLdcache(_) | Task::EnableCudaCompat { .. } => {
            libraries::register(image, writable, task, container)
        }
        Task::Chmod { mode, paths } => paths.iter().try_for_each(|dir| writable.chmod(dir, *mode)),
        Task::DisableDeviceNodeModification => {
            devices::mask_parameters(image).context("cannot mask the driver's parameters")
        }
        Task::UpdateApplicationProfile => devices::write_profile(image, writable),
        Task::ApplyCudaMemoryLimits => requirements::refuse_memory_limit(container),
        Task::Noop => Ok(()),
        Task::Unknown(reason) => {
            tracing::warn!("the hook is skipped, as {reason}");
            Ok(())
        }
    }
}
