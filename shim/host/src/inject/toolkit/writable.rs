//! Changing the parts of a container that belong to it alone: its image, and its private `/dev`.
//! The toolkit would also write into a volume. gpushim skips such a change, with a warning.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_core::container::Container;
use gpushim_core::wire::driver::RootWrites;

use crate::inject::editor::Editor;
use crate::log::PassOver;
use crate::system::replace::{Access, replace, temporary_files};
use crate::system::rootfs::{Root, path_of};

pub struct Writable<'a> {
    image: &'a Root,
    dev: Option<Root>,
}

impl<'a> Writable<'a> {
    pub fn of(image: &'a Root, container: &Container) -> Self {
        let open_dev = || Root::open(&path_of(&image.find_without_links("/dev".as_ref())?));
        let dev = if container.has_private_dev() { open_dev().pass_over("/dev") } else { None };
        Self { image, dev }
    }

    /// Replaces any file or link at `path`.
    pub fn link(&self, path: &Path, target: &Path) -> Result<()> {
        let linked = self.in_parent(path, |path| match symlink(target, path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => replace_link(path, target),
            made => made,
        });
        skip_in_volume(linked, path).with_context(|| format!("cannot link {}", path.display()))
    }

    pub fn write(&self, path: &Path, content: &[u8]) -> Result<()> {
        let written = self.in_parent(path, |path| replace(path, content, Access::PUBLIC));
        skip_in_volume(written, path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// A directory that the container lacks is no error, because a spec's hook serves all its devices.
    pub fn chmod(&self, dir: &Path, mode: u32) -> Result<()> {
        let (root, inside) = self.root_of(dir);
        let Some(handle) = root.image_dir(inside).pass_over(dir.display()) else { return Ok(()) };
        fs::set_permissions(path_of(&handle), Permissions::from_mode(mode))
            .with_context(|| format!("cannot change the mode of {}", dir.display()))
    }

    /// Creates the directory of `path`, and calls `change` with a path on the host that leads into it.
    fn in_parent(&self, path: &Path, change: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        let (root, inside) = self.root_of(dir);
        let handle = Editor::new(root, RootWrites::Permanent).dir(&Path::new("/").join(inside))?;
        change(&path_of(&handle).join(name))
    }

    fn root_of<'p>(&self, path: &'p Path) -> (&Root, &'p Path) {
        match (&self.dev, path.strip_prefix("/dev")) {
            (Some(dev), Ok(inside)) => (dev, inside),
            _ => (self.image, path),
        }
    }
}

fn replace_link(path: &Path, target: &Path) -> io::Result<()> {
    if !fs::read_link(path).is_ok_and(|old| old == target) {
        let dir = path.with_file_name("");
        temporary_files().make_in(dir, |temporary| symlink(target, temporary))?.persist(path)?;
    }
    Ok(())
}

/// The two errors mean that the path's directory is in a mount, or that the path is one.
fn skip_in_volume(outcome: io::Result<()>, path: &Path) -> io::Result<()> {
    match outcome {
        Err(error)
            if [ErrorKind::CrossesDevices, ErrorKind::ResourceBusy].contains(&error.kind()) =>
        {
            tracing::warn!("{} is left as it is, as it is not the image's", path.display());
            Ok(())
        }
        outcome => outcome,
    }
}
