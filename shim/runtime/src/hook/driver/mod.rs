//! Puts the driver into a container. It runs in the container's mount namespace, before the root
//! is switched, so host paths still resolve.

pub mod compat;
mod folder;
mod jobs;
mod links;
mod loader;

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, umask};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use self::folder::Folder;
use crate::node::nvidia::{Content, PROC};
use crate::plan::DriverMount;
use crate::rootfs::{Root, path_of};

/// The mounts that complete a driver whose folder is laid out and whose image is prepared.
pub struct Mounts {
    /// A file on the host, and the empty file in the folder that it belongs on.
    pub files: Vec<(PathBuf, PathBuf)>,
    pub covers: Vec<Cover>,
}

/// A file in the container that one in the driver's folder must hide.
pub struct Cover {
    pub inner: PathBuf,
    pub path: PathBuf,
    handle: OwnedFd,
}

/// Lays the driver out in `dir`, which only we write to, and makes the image find it. `fill` is
/// called with each of `Mounts::files`.
pub fn prepare(
    image: &Root,
    dir: &Path,
    mut driver: DriverMount,
    fill: fn(&Path, &Path) -> Result<()>,
) -> Result<Mounts> {
    driver.files.data.extend(driver.gpu_mask.map(gpu_profile));
    let driver = &driver;
    umask(Mode::from_bits_truncate(0o022));
    // From here on a relative path is one in the driver's folder.
    env::set_current_dir(dir)?;
    let programs = &driver.files.programs;
    ensure!(programs.iter().all(|program| program.file_name().is_some()), "a program has no name");
    // The links need none of this, and so do not wait for it.
    let layout = OnceLock::new();
    let folder =
        || layout.get_or_init(|| Folder::lay_out(driver, compat::find(image, driver).as_ref()));
    let no_cover = |()| Vec::new();
    // The longest come first. No two write the same file.
    let covers = jobs::run(&[
        &|| Ok(links::add(image, driver)),
        &|| {
            folder().make()?;
            folder().binds.iter().try_for_each(|(source, inner)| fill(source, inner)).map(no_cover)
        },
        &|| register(image, driver, &folder().libraries).map(Vec::from_iter),
        &|| links::add_for_dri(image, driver).or(Ok(())).map(no_cover),
        &|| mask_parameters(image).map(Vec::from_iter),
    ])?;
    Ok(Mounts { covers, files: layout.into_inner().unwrap_or_default().binds })
}

/// EGL and Vulkan list every GPU that the kernel has, unless a profile masks them.
fn gpu_profile(mask: u64) -> (PathBuf, Content) {
    let profile = format!(r#"{{"name":"gpushim","settings":["EGLVisibleDGPUDevices",{mask}]}}"#);
    let rule = r#"{"pattern":[],"profile":"gpushim"}"#;
    let text = format!(r#"{{"profiles":[{profile}],"rules":[{rule}]}}"#);
    ("/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf".into(), Content::Text(text))
}

fn register(image: &Root, driver: &DriverMount, libraries: &[PathBuf]) -> Result<Option<Cover>> {
    match loader::register(image, driver, libraries) {
        Err(_) if driver.on_library_path => Ok(None),
        registered => registered.context(
            "cannot add the driver to the image's /etc/ld.so.cache; /etc must be a folder of the \
             image, and that a file of a usual size",
        ),
    }
}

pub(super) fn install(root: &Path, driver: DriverMount) -> Result<()> {
    let image = Root::open(root).with_context(|| format!("cannot open {}", root.display()))?;
    let tmpfs = image.find_direct(&driver.dir).with_context(|| {
        format!("cannot open {}, which must not be a link in the image", driver.dir.display())
    })?;
    ensure!(
        fstatfs(&tmpfs)?.filesystem_type() == TMPFS_MAGIC,
        "{} is not our tmpfs",
        driver.dir.display()
    );
    let Mounts { covers, .. } = prepare(&image, &path_of(&tmpfs), driver, |source, inner| {
        bind(source, inner).with_context(|| {
            format!("cannot mount {}; run `gpushimctl discover`", source.display())
        })
    })?;
    seal(&tmpfs).context("cannot make the driver's files read-only")?;
    for Cover { inner, path, handle } in &covers {
        bind(inner, &path_of(handle))
            .with_context(|| format!("cannot mount over {}", path.display()))?;
    }
    Ok(())
}

/// Told that they may, the driver's libraries make a node for every GPU of the host.
fn mask_parameters(image: &Root) -> Result<Option<Cover>> {
    const MAY: &str = "ModifyDeviceFiles: 1";
    let path = Path::new(PROC).join("params");
    let Ok(handle) = image.find_direct(&path) else { return Ok(None) };
    let Some(text) = fs::read_to_string(&path).ok().filter(|text| text.contains(MAY)) else {
        return Ok(None);
    };
    fs::write("params", text.replace(MAY, "ModifyDeviceFiles: 0"))?;
    Ok(Some(Cover { inner: "params".into(), path, handle }))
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
