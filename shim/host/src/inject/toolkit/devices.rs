//! The toolkit's two hooks that keep the driver's libraries away from the host's other GPUs.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{env, fs};

use anyhow::Result;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::minor;

use super::writable::Writable;
use crate::inject::hide_gpus;
use crate::log::PassOver;
use crate::system::files::names_in;
use crate::system::rootfs::{Root, path_of};

/// The masked copy needs a filesystem, and no directory of the image may be added for it. So a tmpfs
/// is mounted for a moment on this directory, which every procfs has.
const BORROWED_DIR: &str = "/proc/fs";
const NONE: Option<&str> = None;

pub fn mask_parameters(image: &Root) -> Result<()> {
    let find_dir = || image.find_without_links(Path::new(BORROWED_DIR));
    let Some(dir) = find_dir().pass_over("the container has no /proc") else { return Ok(()) };
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("tmpfs"), &path_of(&dir), Some("tmpfs"), flags, Some("size=64k"))?;
    env::set_current_dir(path_of(&find_dir()?))?;
    if let Some(copy) = hide_gpus::mask_parameters(image, ".".as_ref())? {
        // A bind mount inherits these flags.
        let read_only = flags | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
        mount(NONE, ".", NONE, read_only, NONE)?;
        mount(Some(&copy.source), &path_of(&copy.handle), NONE, MsFlags::MS_BIND, NONE)?;
    }
    Ok(umount2(".", MntFlags::MNT_DETACH)?)
}

/// Limits EGL and Vulkan to the GPUs whose device nodes the container has.
pub fn write_profile(image: &Root, writable: &Writable) -> Result<()> {
    let Some(dev) = image.find_without_links("/dev".as_ref()).pass_over("/dev") else {
        return Ok(());
    };
    let dev = path_of(&dev);
    let bit_of = |name: &String| {
        name.strip_prefix("nvidia")?.parse::<u32>().ok()?;
        let node = fs::symlink_metadata(dev.join(name)).pass_over(name)?;
        let minor = node.file_type().is_char_device().then(|| minor(node.rdev()))?;
        1u64.checked_shl(minor as u32)
    };
    let mask = names_in(&dev).iter().filter_map(bit_of).fold(0, |mask, bit| mask | bit);
    if mask == 0 {
        return Ok(());
    }
    writable.write(hide_gpus::PROFILE.as_ref(), hide_gpus::gpu_profile(mask).as_bytes())
}
