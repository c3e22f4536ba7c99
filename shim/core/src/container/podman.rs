//! The files of Podman's storage that lead from a container to its image's annotations.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
struct StoredContainer<'a> {
    id: &'a str,
    #[serde(default)]
    image: &'a str,
}

#[derive(Deserialize)]
struct Manifest {
    annotations: Option<BTreeMap<String, String>>,
}

/// The ID of a container's image, from `containers.json`. It is empty under `--rootfs`.
pub fn image_of(containers_json: &[u8], container: &str) -> Result<Option<String>> {
    let containers: Option<Vec<StoredContainer>> = serde_json::from_slice(containers_json)?;
    let Some(found) = containers.iter().flatten().find(|stored| stored.id == container) else {
        return Ok(None);
    };
    ensure!(found.image.bytes().all(|byte| byte.is_ascii_hexdigit()), "the image's ID is invalid");
    Ok(Some(found.image.into()))
}

pub fn manifest_annotations(manifest: &[u8]) -> Result<BTreeMap<String, String>> {
    Ok(serde_json::from_slice::<Manifest>(manifest)?.annotations.unwrap_or_default())
}

/// The directories that hold images, from the arguments that conmon keeps for Podman's clean-up.
pub fn image_stores(conmon_args: &[&str]) -> Vec<PathBuf> {
    let args: Vec<&str> =
        conmon_args.iter().copied().filter(|arg| *arg != "--exit-command-arg").collect();
    let mut stores = Vec::new();
    for pair in args.windows(2) {
        match (pair[0], pair[1].split_once("imagestore=")) {
            ("--root", _) => stores.push(pair[1].into()),
            ("--storage-opt", Some((_, list))) => stores.extend(list.split(',').map(PathBuf::from)),
            _ => {}
        }
    }
    stores
}
