//! A cache of parsed YAML specs. Parsing a GPU driver's spec takes longer than the rest of a `create`,
//! and every container asks for the same one.
//!
//! An entry holds gpushim's version, the spec's whole text, a NUL, and the parsed spec as JSON. It is
//! used only if the first two match, so it can never be stale.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::Spec;
use gpushim_core::wire::hash::stable_hash;

use crate::log::PassOver;
use crate::state;
use crate::system::files::{self, create_dir};
use crate::system::replace::{Access, replace, sweep};

const VERSION_LINE: &[u8] = concat!(env!("CARGO_PKG_VERSION"), "\n").as_bytes();
const MAX_SOURCE_BYTES: usize = 256 << 10;
const MAX_ENTRY_BYTES: u64 = 1 << 20;

/// Gives the same result as `Spec::parse(source)`.
pub fn parse(file: &Path, source: &[u8]) -> Result<Spec> {
    let is_yaml = file.extension().is_some_and(|extension| extension == "yaml");
    if !is_yaml || source.len() > MAX_SOURCE_BYTES {
        return Spec::parse(source);
    }
    let Some(path) = entry_path(file).pass_over("the spec cache") else {
        return Spec::parse(source);
    };
    let key = [VERSION_LINE, source, b"\0"].concat();
    if let Some(spec) = read(&path, &key).pass_over(path.display()) {
        return Ok(spec);
    }
    let spec = Spec::parse(source)?;
    write(&path, key, &spec).pass_over(path.display());
    Ok(spec)
}

/// The cache has 16 slots, and a hash of the spec's path picks one, so that the cache stays small
/// when a DRA driver writes a file for each claim.
fn entry_path(file: &Path) -> Result<PathBuf> {
    let hash = stable_hash(file.as_os_str().as_encoded_bytes());
    Ok(state::dir()?.join("specs").join(&hash[hash.len() - 1..]))
}

fn read(path: &Path, key: &[u8]) -> Result<Spec> {
    let entry = files::read(path, MAX_ENTRY_BYTES)?;
    Ok(serde_json::from_slice(entry.strip_prefix(key).context("it is for another text")?)?)
}

fn write(path: &Path, mut entry: Vec<u8>, spec: &Spec) -> Result<()> {
    let dir = path.with_file_name("");
    serde_json::to_writer(&mut entry, spec)?;
    create_dir(&dir, 0o700)?;
    sweep(&dir);
    Ok(replace(path, &entry, Access::PRIVATE)?)
}
