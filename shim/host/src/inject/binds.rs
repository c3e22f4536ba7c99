//! The driver as plain bind mounts, for an engine that runs no hooks.
//!
//! Without a hook there are no links, so a library is mounted once for each of its names.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_core::wire::driver::{Content, DriverFiles};
use gpushim_core::wire::spec::APPTAINER_LIB_DIR;

use super::libraries::GBM_BACKEND;
use crate::driver_layout::aliases;
use crate::system::files::create_dir;
use crate::system::replace::{Access, replace};

/// Each path in the container, with the host's file to mount there. A vendor file that gpushim has
/// rewritten, and that is in no stored copy of the driver, is taken from `text_dir`.
pub fn list(files: &DriverFiles, text_dir: &Path) -> BTreeMap<PathBuf, PathBuf> {
    let mut binds = BTreeMap::new();
    let mut add = |target: PathBuf, source: &Path| {
        binds.entry(target).or_insert_with(|| source.into());
    };
    for (dir, library) in files.libraries() {
        let source = dir.join(&library.0);
        for name in aliases(library).chain([library.0.clone()]) {
            add(Path::new(APPTAINER_LIB_DIR).join(name), &source);
        }
        // Mesa opens this by its path, which differs between Debian's images and Red Hat's.
        if library.1.as_deref() == Some(GBM_BACKEND) {
            for dir in [format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into()] {
                add(Path::new(&dir).join("gbm/nvidia-drm_gbm.so"), &source);
            }
        }
    }
    for program in &files.programs {
        add(Path::new("/usr/bin").join(program.file_name().unwrap_or_default()), program);
    }
    for (path, content) in &files.data {
        match content {
            Content::File(source) => add(path.clone(), source),
            Content::Text(_) => add(path.clone(), &text_path(text_dir, path)),
        }
    }
    binds
}

/// Whether `list` takes any file from its `text_dir`.
pub fn needs_text_dir(files: &DriverFiles) -> bool {
    files.data.iter().any(|(_, content)| matches!(content, Content::Text(_)))
}

pub fn write_text_dir(files: &DriverFiles, text_dir: &Path) -> Result<()> {
    for (path, content) in &files.data {
        if let Content::Text(text) = content {
            let file = text_path(text_dir, path);
            create_dir(&file.with_file_name(""), 0o755)?;
            replace(&file, text.as_bytes(), Access::PUBLIC)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
    }
    Ok(())
}

fn text_path(text_dir: &Path, in_container: &Path) -> PathBuf {
    text_dir.join(in_container.strip_prefix("/").unwrap_or(in_container))
}
