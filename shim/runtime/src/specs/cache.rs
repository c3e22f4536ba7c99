//! YAML specs that have been parsed before. Parsing a GPU driver's takes longer than all else in a
//! `create`, and every container asks for the same one.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::Spec;
use gpushim_cdi::files::{self, Access};

use crate::state;

/// Another release may read the same text in another way.
const RELEASE: &[u8] = concat!(env!("CARGO_PKG_VERSION"), "\n").as_bytes();
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// As `Spec::parse`. An entry is the release, the whole text and then the spec as JSON, so it can
/// only ever answer for that very text.
pub(super) fn parse(file: &Path, source: &[u8]) -> Result<Spec> {
    let is_worth_it = file.extension().is_some_and(|extension| extension == "yaml")
        && source.len() <= MAX_SOURCE_BYTES;
    let Some(path) = is_worth_it.then(|| entry_for(file)).flatten() else {
        return Spec::parse(source);
    };
    let key = [RELEASE, source, b"\0"].concat();
    let entry = files::read(&path, 1 << 20).unwrap_or_default();
    if let Some(Ok(spec)) = entry.strip_prefix(&*key).map(serde_json::from_slice) {
        return Ok(spec);
    }
    let spec = Spec::parse(source)?;
    let _ = store(&path, key, &spec);
    Ok(spec)
}

/// There are 16, as a DRA driver writes a new file for each claim.
fn entry_for(file: &Path) -> Option<PathBuf> {
    let slot = state::name_for(file.as_os_str().as_bytes()).pop()?;
    Some(state::dir().ok()?.join(format!("specs/{slot}")))
}

fn store(path: &Path, mut entry: Vec<u8>, spec: &Spec) -> Result<()> {
    let dir = path.with_file_name("");
    serde_json::to_writer(&mut entry, spec)?;
    state::create_dir(&dir, 0o700)?;
    files::sweep_at(&dir);
    Ok(files::replace(path, &entry, Access::PRIVATE)?)
}
