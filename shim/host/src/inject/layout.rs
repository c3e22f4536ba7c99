//! The files and links in the driver's directory. Paths here are relative to that directory.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_core::wire::driver::{Content, DriverMount, Library, data_path};

use super::compat::Compat;

#[derive(Default)]
pub struct Layout<'a> {
    /// Each file on the host, with the empty file that it is to be mounted on.
    pub binds: Vec<(PathBuf, PathBuf)>,
    /// Every path by which a library can be loaded.
    pub libraries: Vec<PathBuf>,
    texts: Vec<(PathBuf, &'a str)>,
    /// Each link with its target. A target in the image is only ever followed inside the container.
    links: Vec<(PathBuf, PathBuf)>,
    names_in_lib: BTreeSet<String>,
}

impl<'a> Layout<'a> {
    /// `compat` is the image's forward-compatibility libraries, if they are to replace the host's.
    pub fn of(driver: &'a DriverMount, compat: Option<&Compat>) -> Self {
        let mut layout = Self::default();
        let files = &driver.files;
        layout.names_in_lib.extend(files.libraries().map(|(_, Library(name, _))| name.clone()));
        for (dir, library @ Library(name, _)) in files.libraries() {
            let replacement = compat.and_then(|compat| compat.replacement_of(name));
            // A replaced library is kept out of `lib`, or `ldconfig` would point the soname back at it.
            let path = Path::new(if replacement.is_some() { "replaced" } else { "lib" }).join(name);
            layout.binds.push((dir.join(name), path.clone()));
            layout.libraries.push(path);
            let target = replacement.unwrap_or_else(|| name.into());
            for alias in aliases(library) {
                layout.add_library_link(alias, &target);
            }
        }
        for (name, path) in compat.into_iter().flat_map(Compat::files) {
            layout.add_library_link(name.into(), &path);
        }
        for program in &files.programs {
            let name = program.file_name().unwrap_or_default();
            layout.binds.push((program.clone(), Path::new("bin").join(name)));
        }
        for (path, content) in &files.data {
            match content {
                Content::File(source) => layout.binds.push((source.clone(), data_path(path))),
                Content::Text(text) => layout.texts.push((data_path(path), text)),
            }
        }
        layout
    }

    /// The first link to take a name keeps it.
    fn add_library_link(&mut self, name: String, target: &Path) {
        let link = Path::new("lib").join(&name);
        if self.names_in_lib.insert(name) {
            self.libraries.push(link.clone());
            self.links.push((link, target.into()));
        }
    }

    /// Creates everything in the working directory.
    pub fn create(&self) -> Result<()> {
        let mount_points = self.binds.iter().map(|(_, path)| (path, ""));
        let files: Vec<_> =
            mount_points.chain(self.texts.iter().map(|(path, text)| (path, *text))).collect();
        let mut dirs: BTreeSet<&Path> =
            files.iter().filter_map(|(path, _)| path.parent()).collect();
        dirs.extend([Path::new("bin"), Path::new("lib")]);
        for dir in dirs {
            fs::create_dir_all(dir)?;
        }
        for (path, text) in files {
            fs::write(path, text)?;
        }
        for (link, target) in &self.links {
            symlink(target, link)?;
        }
        Ok(())
    }
}

/// The other names that programs open a library by: its soname, and usually its development name.
fn aliases(Library(_, soname): &Library) -> impl Iterator<Item = String> {
    let other = match soname.as_deref().and_then(|soname| soname.split_once(".so.")) {
        Some(("libGLX_nvidia", _)) => Some("libGLX_indirect.so.0".into()),
        Some((stem, _)) => Some(format!("{stem}.so")),
        None => None,
    };
    soname.clone().into_iter().chain(other)
}
