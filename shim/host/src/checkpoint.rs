//! gpushim's file in the image directory of a CRIU checkpoint. Engines carry it along with CRIU's files.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_core::wire::checkpoint::{FILE_NAME, Resources};

use crate::system::files;
use crate::system::replace::{Access, replace};

const MAX_BYTES: u64 = 1 << 20;

pub fn write(image_dir: &Path, resources: &Resources) -> Result<()> {
    files::create_dir(image_dir, 0o700)?;
    let path = image_dir.join(FILE_NAME);
    replace(&path, &serde_json::to_vec(resources)?, Access::PRIVATE.durable(0o600))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Returns `None` if the checkpoint has no such file.
pub fn read(image_dir: &Path) -> Result<Option<Resources>> {
    let path = image_dir.join(FILE_NAME);
    let parse = || match files::read(&path, MAX_BYTES) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            anyhow::Ok(None)
        }
        bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// An image directory can be used again, for another container.
pub fn remove(image_dir: &Path) {
    files::discard(&image_dir.join(FILE_NAME));
}
