//! Rewriting the driver's OpenCL, Vulkan and EGL registration files for a container. Some packages
//! name a library by its path on the host, which a container does not have, so such a path is cut
//! down to the library's file name.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use gpushim_core::wire::driver::Content;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::attribute;
use serde_json::Value;

/// The rewritten text of `file`, or the file itself if it needs no rewriting.
pub fn content(file: PathBuf) -> Content {
    let rewritten = match file.extension().and_then(OsStr::to_str) {
        Some("icd") => rewrite_icd(&file),
        Some("json") => rewrite_json(&file),
        _ => None,
    };
    rewritten.map_or(Content::File(file), Content::Text)
}

/// An OpenCL `.icd` file contains nothing but a library's name or path.
fn rewrite_icd(file: &Path) -> Option<String> {
    let library = attribute(file)?;
    let (_, name) = library.rsplit_once('/')?;
    Some(format!("{name}\n"))
}

fn rewrite_json(file: &Path) -> Option<String> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
    let mut json = read().pass_over(format_args!("cannot read {}", file.display()))?;
    strip_library_dirs(&mut json).then(|| json.to_string())
}

/// Removes the directory from every `library_path`. Returns whether anything changed.
fn strip_library_dirs(json: &mut Value) -> bool {
    if let Some((_, name)) = json["library_path"].as_str().and_then(|path| path.rsplit_once('/')) {
        json["library_path"] = name.into();
        return true;
    }
    let children: Vec<&mut Value> = match json {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    let mut changed = false;
    for child in children {
        changed |= strip_library_dirs(child);
    }
    changed
}
