//! The driver's libraries at the paths where programs look without the loader's cache.
//!
//! What the image lacks is added as a symbolic link. A copy that the image has is hidden by a mount.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use gpushim_core::wire::driver::{DriverMount, FILES_DIR, LIB_DIR, Library};

use super::compat::Compat;
use super::editor::Editor;
use super::layout::aliases;
use super::overmount::Overmount;
use crate::system::files::is_same_file;
use crate::system::rootfs::{Root, path_of};

/// The libraries that programs are linked against, and that therefore need their development name.
const PUBLIC: [&str; 8] = [
    "libcuda.so",
    "libnvcuvid.so",
    "libnvidia-encode.so",
    "libnvidia-fbc.so",
    "libnvidia-ml.so",
    "libnvidia-nvvm.so",
    "libnvidia-opticalflow.so",
    "libnvidia-ptxjitcompiler.so",
];
/// A directory that has a copy of the driver has one of these.
const CORE: [&str; 2] = ["libcuda.so.1", "libnvidia-ml.so.1"];
pub const GBM_BACKEND: &str = "libnvidia-allocator.so.1";

/// Returns the overmounts that hide the image's copies.
pub fn add(editor: &Editor, driver: &DriverMount, compat: Option<&Compat>) -> Vec<Overmount> {
    let image = editor.image;
    let may_replace = |old: &Path| driver.may_replace(old);
    // Each name that a library is opened by, with the library's file name.
    let mut names: Vec<(String, &str)> = Vec::new();
    for (_, library @ Library(file, soname)) in driver.files.libraries() {
        let is_wanted = |name: &String| !name.ends_with(".so") || PUBLIC.contains(&&**name);
        let own_name = soname.is_none().then(|| file.clone());
        names.extend(
            own_name
                .into_iter()
                .chain(aliases(library).filter(is_wanted))
                .map(|name| (name, &**file)),
        );
    }
    let hide =
        |dir: &Path, (name, file): &(String, &str)| hide_copy(image, &dir.join(name), file, compat);

    let mut overmounts = Vec::new();
    let lib = driver.dir.join(LIB_DIR);
    let usual_dir = usual_dir(image);
    if let Some(dir) = &usual_dir {
        let links: Vec<_> = names.iter().map(|(name, _)| (&**name, lib.join(name))).collect();
        overmounts.extend(
            editor
                .link_all(dir, &links, may_replace)
                .into_iter()
                .filter_map(|at| hide(dir, &names[at])),
        );
        if names.iter().any(|(name, _)| name == GBM_BACKEND) {
            editor.link_all(
                &dir.join("gbm"),
                &[("nvidia-drm_gbm.so", lib.join(GBM_BACKEND))],
                may_replace,
            );
        }
    }
    for dir in driver.search_dirs.iter().filter(|dir| Some(*dir) != usual_dir.as_ref()) {
        if CORE.iter().any(|name| image.image_file(&dir.join(name)).is_some()) {
            overmounts.extend(names.iter().filter_map(|name| hide(dir, name)));
        }
    }
    overmounts
}

/// Whether the loader searches `dir` even with no cache and no search path.
pub fn is_default_dir(dir: &Path) -> bool {
    let below_usr = dir.strip_prefix("/usr").or(dir.strip_prefix("/")).unwrap_or(dir);
    ["lib", "lib64", &format!("lib/{ARCH}-linux-gnu")]
        .iter()
        .any(|name| below_usr == Path::new(name))
}

/// The directory that has the image's C library, or else the likeliest that exists.
fn usual_dir(image: &Root) -> Option<PathBuf> {
    let usual = [
        format!("/usr/lib/{ARCH}-linux-gnu"),
        "/usr/lib64".into(),
        format!("/lib/{ARCH}-linux-gnu"),
        "/lib64".into(),
        "/usr/lib".into(),
    ]
    .map(PathBuf::from);
    let with_libc = usual.iter().find(|dir| image.image_file(&dir.join("libc.so.6")).is_some());
    // Without a C library there, /usr/lib may be for another architecture, or for musl.
    with_libc.or_else(|| usual[..2].iter().find(|dir| image.image_dir(dir).is_ok())).cloned()
}

/// Hides the file that `path` leads to behind the driver's `file`, if it is a copy of that library.
fn hide_copy(image: &Root, path: &Path, file: &str, compat: Option<&Compat>) -> Option<Overmount> {
    let handle = image.image_file(path)?;
    // A link by a shared name, such as libGLX_indirect.so.0, may lead to another vendor's library.
    let real = fs::read_link(path_of(&handle)).ok()?;
    let stem = |name: &str| name.split_once(".so").map(|(stem, _)| stem.to_owned());
    if stem(real.file_name()?.to_str()?) != stem(file) {
        return None;
    }
    let replacement = compat.and_then(|compat| image.image_file(&compat.replacement_of(file)?));
    if replacement.is_some_and(|replacement| is_same_file(path_of(&replacement), path_of(&handle)))
    {
        return None;
    }
    Some(Overmount { source: Path::new(FILES_DIR).join(file), target: path.into(), handle })
}
