//! The driver's own folder in a container. Paths here are relative to it.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, mknod};

use super::compat::Compat;
use crate::node::nvidia::{Content, Library};
use crate::plan::DriverMount;

#[derive(Default)]
pub struct Folder {
    /// A file on the host, and the empty file that it is to be mounted on.
    pub binds: Vec<(PathBuf, PathBuf)>,
    /// Every path that a library is loaded by.
    pub libraries: Vec<PathBuf>,
    taken: HashSet<String>,
}

impl Folder {
    pub fn fill(driver: &DriverMount, compat: Option<&Compat>) -> Result<Self> {
        let mut folder = Self::default();
        ["lib", "bin"].iter().try_for_each(fs::create_dir)?;
        folder.taken.extend(driver.files.libraries().map(|(_, Library(name, _))| name.clone()));
        for (dir, library) in driver.files.libraries() {
            let Library(name, _) = library;
            let rival = compat.and_then(|compat| compat.replacement_of(name));
            // In one folder with its rival's links, it would have `ldconfig` try to mend them.
            let inner = Path::new(if rival.is_some() { "replaced" } else { "lib" }).join(name);
            folder.bind(dir.join(name), inner.clone())?;
            folder.libraries.push(inner);
            for link in other_names(library) {
                folder.link(rival.as_deref().unwrap_or(name.as_ref()), link)?;
            }
        }
        for (name, path) in compat.into_iter().flat_map(Compat::files) {
            folder.link(&path, name.into())?;
        }
        for program in &driver.files.programs {
            let name = program.file_name().context("a program has no name")?;
            folder.bind(program.clone(), Path::new("bin").join(name))?;
        }
        for (path, content) in &driver.files.data {
            let inner = DriverMount::inner(path);
            match content {
                Content::File(source) => folder.bind(source.clone(), inner)?,
                Content::Text(text) => {
                    make_file(&inner)?;
                    fs::write(inner, text)?;
                }
            }
        }
        Ok(folder)
    }

    fn bind(&mut self, source: PathBuf, inner: PathBuf) -> Result<()> {
        make_file(&inner)?;
        self.binds.push((source, inner));
        Ok(())
    }

    /// A target in the image is followed only inside the container.
    fn link(&mut self, target: &Path, name: String) -> Result<()> {
        let inner = Path::new("lib").join(&name);
        if self.taken.insert(name) {
            symlink(target, &inner)?;
            self.libraries.push(inner);
        }
        Ok(())
    }
}

fn make_file(inner: &Path) -> Result<()> {
    let make = || mknod(inner, SFlag::S_IFREG, Mode::from_bits_truncate(0o644), 0);
    if make().is_err() {
        fs::create_dir_all(inner.parent().unwrap_or(inner))?;
        make()?;
    }
    Ok(())
}

/// The soname, and the other name that programs open a library by.
fn other_names(Library(_, soname): &Library) -> impl Iterator<Item = String> {
    let other = match soname.as_deref().and_then(|soname| soname.split_once(".so.")) {
        Some(("libGLX_nvidia", _)) => Some("libGLX_indirect.so.0".into()),
        Some((stem, _)) => Some(format!("{stem}.so")),
        None => None,
    };
    soname.clone().into_iter().chain(other)
}
