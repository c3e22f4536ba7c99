//! Reading the CDI spec files in a list of directories.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use gpushim_cdi::{QualifiedName, Registry, Spec, SpecFile};
use memchr::memmem;

use crate::system::{files, trust};

const MAX_SPEC_BYTES: u64 = 16 << 20;

/// Parses the content of the file at a path, possibly through a cache.
type Parse = fn(&Path, &[u8]) -> Result<Spec>;

pub fn load_all(dirs: &[PathBuf]) -> Registry {
    load_matching(dirs, |_| true, |_, bytes| Spec::parse(bytes))
}

/// Parses only the files that mention the vendor of one of `names`. A host can have hundreds of others.
pub fn load_for(dirs: &[PathBuf], names: &[QualifiedName], parse: Parse) -> Registry {
    let vendors: HashSet<&str> = names.iter().map(QualifiedName::vendor).collect();
    let finders: Vec<_> = vendors.into_iter().map(memmem::Finder::new).collect();
    let may_define_one = |bytes: &[u8]| {
        // An empty file may be the one that was meant, cut short by its writer, so it is reported.
        bytes.trim_ascii().is_empty() || finders.iter().any(|vendor| vendor.find(bytes).is_some())
    };
    load_matching(dirs, may_define_one, parse)
}

fn load_matching(dirs: &[PathBuf], is_wanted: impl Fn(&[u8]) -> bool, parse: Parse) -> Registry {
    let mut registry = Registry::new(dirs);
    for (priority, dir) in dirs.iter().enumerate() {
        tracing::debug!("probing for CDI specs in {}", dir.display());
        let paths = match candidates_in(dir) {
            Ok(paths) => paths,
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => {
                registry.add_problem(dir.clone(), &error.into());
                continue;
            }
        };
        for path in paths {
            match read_spec(&path, &is_wanted, parse) {
                Ok(Some(spec)) => registry.add(SpecFile { path, spec, priority }),
                Ok(None) => {}
                Err(error) => registry.add_problem(path, &error),
            }
        }
    }
    registry
}

/// The sorted paths of the files that look like specs, including those whose extension is nearly
/// right, such as `.yml` or `.JSON`.
fn candidates_in(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let looks_like_spec = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default();
        ["json", "yaml", "yml"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    let entries = fs::read_dir(dir)?.flatten();
    let files = entries.filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut paths: Vec<_> = files.map(|entry| entry.path()).filter(looks_like_spec).collect();
    paths.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

fn read_spec(path: &Path, is_wanted: impl Fn(&[u8]) -> bool, parse: Parse) -> Result<Option<Spec>> {
    let bytes = files::read(path, MAX_SPEC_BYTES)?;
    if !is_wanted(&bytes) {
        return Ok(None);
    }
    // The engines silently skip any other extension, and a name must mean the same here as to them.
    ensure!(
        path.extension().is_some_and(|extension| extension == "json" || extension == "yaml"),
        "only names that end in .json or .yaml are read; rename it"
    );
    trust::check(path)?;
    parse(path, &bytes).map(Some)
}
