//! The driver's libraries at the paths where programs look without the loader's cache.
//!
//! What the image lacks is added as a symbolic link. A copy that the image has is hidden by a mount.

use std::fs;
use std::path::{Path, PathBuf};

use gpushim_core::container::library_dirs;
use gpushim_core::wire::driver::{DriverMount, FILES_DIR, LIB_DIR, Library};

use super::editor::Editor;
use super::overmount::Overmount;
use crate::driver_layout::{Compat, aliases};
use crate::probe::root::{glibc_dir, has_driver};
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
pub const GBM_BACKEND: &str = "libnvidia-allocator.so.1";

/// A name that a library is opened by, and the library's file name.
type Name<'a> = (String, &'a str);

/// Adds the links. Returns the overmounts that hide the image's copies where a link was to be.
pub fn add(editor: &Editor, driver: &DriverMount, compat: Option<&Compat>) -> Vec<Overmount> {
    let Some(dir) = usual_dir(editor.image) else { return Vec::new() };
    let may_replace = |old: &Path| driver.may_replace(old);
    let (names, lib) = (names(driver), driver.dir.join(LIB_DIR));
    if names.iter().any(|(name, _)| name == GBM_BACKEND) {
        editor.link_all(
            &dir.join("gbm"),
            &[("nvidia-drm_gbm.so", lib.join(GBM_BACKEND))],
            may_replace,
        );
    }
    let links: Vec<_> = names.iter().map(|(name, _)| (&**name, lib.join(name))).collect();
    let taken = editor.link_all(&dir, &links, may_replace).into_iter().map(|index| &names[index]);
    taken
        .filter_map(|(name, file)| hide_copy(editor.image, &dir.join(name), file, compat))
        .collect()
}

/// Returns the overmounts that hide the image's copies of the driver in `dirs`.
pub fn hide_copies(
    image: &Root,
    dirs: &[PathBuf],
    driver: &DriverMount,
    compat: Option<&Compat>,
) -> Vec<Overmount> {
    let mut overmounts = Vec::new();
    for dir in dirs.iter().filter(|dir| has_driver(image, dir)) {
        let hide = |(name, file): Name| hide_copy(image, &dir.join(name), file, compat);
        overmounts.extend(names(driver).into_iter().filter_map(hide));
    }
    overmounts
}

fn names(driver: &DriverMount) -> Vec<Name<'_>> {
    let mut names = Vec::new();
    for (_, library @ Library(file, soname)) in driver.files.libraries() {
        let is_wanted = |name: &String| !name.ends_with(".so") || PUBLIC.contains(&&**name);
        let own_name = soname.is_none().then(|| file.clone());
        let all = own_name.into_iter().chain(aliases(library).filter(is_wanted));
        names.extend(all.map(|name| (name, &**file)));
    }
    names
}

/// The directory in which the image's distribution would install the driver.
fn usual_dir(image: &Root) -> Option<PathBuf> {
    match glibc_dir(image) {
        // An old distribution keeps glibc in /lib, and other libraries in /usr/lib.
        Some(dir) => {
            Some(Path::new("/usr").join(dir.strip_prefix("/usr").or(dir.strip_prefix("/")).ok()?))
        }
        // /usr/lib may then be for another architecture, or for musl.
        None => {
            let [debian, _, red_hat, ..] = library_dirs::default_dirs();
            [debian, red_hat].into_iter().find(|dir| image.image_dir(dir).is_ok())
        }
    }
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
