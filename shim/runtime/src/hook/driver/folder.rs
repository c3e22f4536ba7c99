//! The driver's own folder in a container. Paths here are relative to it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::compat::Compat;
use crate::node::nvidia::{Content, Library};
use crate::plan::DriverMount;

#[derive(Default)]
pub struct Folder<'a> {
    /// A file on the host, and the empty file that it is to be mounted on.
    pub binds: Vec<(PathBuf, PathBuf)>,
    /// Every path that a library is loaded by.
    pub libraries: Vec<PathBuf>,
    texts: Vec<(PathBuf, &'a str)>,
    /// A target, and the links to it. One in the image is followed only inside the container.
    links: Vec<(PathBuf, Vec<PathBuf>)>,
    taken: BTreeSet<String>,
}

impl<'a> Folder<'a> {
    pub fn lay_out(driver: &'a DriverMount, compat: Option<&Compat>) -> Self {
        let mut folder = Self::default();
        folder.taken.extend(driver.files.libraries().map(|(_, Library(name, _))| name.clone()));
        for (dir, library) in driver.files.libraries() {
            let Library(name, _) = library;
            let rival = compat.and_then(|compat| compat.replacement_of(name));
            // In one folder with its rival's links, it would have `ldconfig` try to mend them.
            let inner = Path::new(if rival.is_some() { "replaced" } else { "lib" }).join(name);
            folder.binds.push((dir.join(name), inner.clone()));
            folder.libraries.push(inner);
            folder.link(rival.unwrap_or_else(|| name.into()), other_names(library));
        }
        for (name, path) in compat.into_iter().flat_map(Compat::files) {
            folder.link(path, [name.into()].into_iter());
        }
        for program in &driver.files.programs {
            let name = program.file_name().unwrap_or_default();
            folder.binds.push((program.clone(), Path::new("bin").join(name)));
        }
        for (path, content) in &driver.files.data {
            let inner = DriverMount::inner(path);
            match content {
                Content::File(source) => folder.binds.push((source.clone(), inner)),
                Content::Text(text) => folder.texts.push((inner, text)),
            }
        }
        folder
    }

    fn link(&mut self, target: PathBuf, names: impl Iterator<Item = String>) {
        let free = names.filter(|name| self.taken.insert(name.clone()));
        let links: Vec<_> = free.map(|name| Path::new("lib").join(name)).collect();
        self.libraries.extend_from_slice(&links);
        self.links.push((target, links));
    }

    /// Makes it in the working folder.
    pub fn make(&self) -> Result<()> {
        let mount_points = || self.binds.iter().map(|(_, inner)| inner);
        let files = mount_points().chain(self.texts.iter().map(|(inner, _)| inner));
        let mut dirs = BTreeSet::from(["bin".as_ref(), "lib".as_ref()]);
        for file in files {
            let ancestors = file.ancestors().skip(1).map(Path::as_os_str);
            let _ = ancestors.take_while(|dir| !dir.is_empty()).all(|dir| dirs.insert(dir));
        }
        dirs.iter().try_for_each(fs::create_dir)?;
        make_alike(mount_points(), |path| fs::write(path, ""))?;
        self.texts.iter().try_for_each(|(inner, text)| fs::write(inner, text))?;
        for (target, links) in &self.links {
            make_alike(links.iter(), |path| symlink(target, path))?;
        }
        Ok(())
    }
}

/// Another name for a file costs half of what a new file does.
fn make_alike<'a>(
    mut paths: impl Iterator<Item = &'a PathBuf>,
    make: impl Fn(&Path) -> std::io::Result<()>,
) -> std::io::Result<()> {
    let Some(first) = paths.next() else { return Ok(()) };
    make(first)?;
    paths.try_for_each(|path| fs::hard_link(first, path))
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
