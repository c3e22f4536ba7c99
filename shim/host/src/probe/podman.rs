//! Reading the annotations of a container's image from Podman's storage.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_core::container::podman::{image_of, image_stores, manifest_annotations};

use crate::log::PassOver;
use crate::system::files;

const MAX_BYTES: u64 = 64 << 20;

/// Podman's bundle is `STORE/DRIVER-containers/ID/userdata`. Any other bundle has no image.
pub fn image_annotations(bundle: &Path) -> Result<BTreeMap<String, String>> {
    let Some((store, driver, id)) = split(bundle) else { return Ok(BTreeMap::new()) };
    read(store, driver, id).context(
        "this Podman copies an image's annotations into the bundle, and gpushim cannot tell them from \
         yours; use Podman 4.7 or later",
    )
}

fn split(bundle: &Path) -> Option<(&Path, &str, &str)> {
    let container = bundle.parent().filter(|_| bundle.ends_with("userdata"))?;
    let containers = container.parent()?;
    let driver = containers.file_name()?.to_str()?.strip_suffix("-containers")?;
    Some((containers.parent()?, driver, container.file_name()?.to_str()?))
}

fn read(store: &Path, driver: &str, id: &str) -> Result<BTreeMap<String, String>> {
    let read = |path: PathBuf| files::read(&path, MAX_BYTES).pass_over(path.display());
    let containers = store.join(format!("{driver}-containers"));
    let listed_in = |name| image_of(&read(containers.join(name))?, id).pass_over(name)?;
    let image = ["containers.json", "volatile-containers.json"].into_iter().find_map(listed_in);
    let image = image.with_context(|| format!("{} does not list {id}", containers.display()))?;
    if image.is_empty() {
        return Ok(BTreeMap::new());
    }
    let in_store = |store: &Path| read(store.join(format!("{driver}-images/{image}/manifest")));
    let manifest = in_store(store).or_else(|| other_stores().iter().find_map(|dir| in_store(dir)));
    manifest_annotations(&manifest.with_context(|| format!("the image {image} has no manifest"))?)
}

/// The runtime's parent is conmon, whose arguments have Podman's storage settings.
fn other_stores() -> Vec<PathBuf> {
    let path = format!("/proc/{}/cmdline", parent_id());
    let bytes = fs::read(&path).pass_over(&path).unwrap_or_default();
    image_stores(&String::from_utf8_lossy(&bytes).split('\0').collect::<Vec<_>>())
}
