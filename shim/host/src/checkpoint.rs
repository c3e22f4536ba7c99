//! gpushim's files in the image directory of a CRIU checkpoint. Engines carry them along with CRIU's files.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_core::wire::backup;
use gpushim_core::wire::checkpoint::{FILE_NAME, Resources};

use crate::bundle::MAX_BACKUP_BYTES;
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

/// Copies each backup of a `config.json` that the directory `to` lacks, or all of them if `overwrite`.
pub fn copy_backups(from: &Path, to: &Path, overwrite: bool) -> Result<()> {
    for name in backup::FILE_NAMES {
        let (source, target) = (from.join(name), to.join(name));
        if source.exists() && (overwrite || !target.exists()) {
            let copy =
                || replace(&target, &files::read(&source, MAX_BACKUP_BYTES)?, Access::PRIVATE);
            copy().with_context(|| format!("cannot copy {}", source.display()))?;
        }
    }
    Ok(())
}
