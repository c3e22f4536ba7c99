//! The spec files in a list of folders, and which of them defines a name.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use memchr::memmem;
use serde::Serialize;

use crate::{ContainerEdits, QualifiedName, Spec, files};

const MAX_SPEC_BYTES: u64 = 16 << 20;

/// `Spec::parse`, or a cache of it, for the content of the file at a path.
type Parse = fn(&Path, &[u8]) -> Result<Spec>;

#[derive(Debug)]
pub struct SpecFile {
    pub path: PathBuf,
    pub spec: Spec,
    /// The folder's place in the list. A later folder wins.
    priority: usize,
}

/// A file or folder that was left out.
#[derive(Debug, Serialize)]
pub struct Problem {
    pub path: PathBuf,
    pub error: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.error)
    }
}

/// Indices into `Registry::files` and that file's devices.
#[derive(Debug)]
struct Definition {
    file: usize,
    device: usize,
    /// Two files of one folder that both define the name. As in the reference library, that makes it
    /// unusable, whatever a later folder says.
    conflict: Option<(usize, usize)>,
}

#[derive(Debug, Default)]
pub struct Registry {
    dirs: Vec<PathBuf>,
    files: Vec<SpecFile>,
    definitions: BTreeMap<String, Definition>,
    problems: Vec<Problem>,
}

impl Registry {
    pub fn load_all(dirs: &[PathBuf]) -> Self {
        Self::load_matching(dirs, |_| true, |_, bytes| Spec::parse(bytes))
    }

    /// Parses only the files whose bytes mention the vendor of one of `names`.
    pub fn load_for(dirs: &[PathBuf], names: &[QualifiedName], parse: Parse) -> Self {
        let vendors: HashSet<&str> = names.iter().map(QualifiedName::vendor).collect();
        if vendors.is_empty() {
            return Self::default();
        }
        let finders: Vec<_> = vendors.into_iter().map(memmem::Finder::new).collect();
        Self::load_matching(
            dirs,
            |bytes| finders.iter().any(|vendor| vendor.find(bytes).is_some()),
            parse,
        )
    }

    fn load_matching(dirs: &[PathBuf], wanted: impl Fn(&[u8]) -> bool, parse: Parse) -> Self {
        let mut registry = Self { dirs: dirs.to_vec(), ..Self::default() };
        for (priority, dir) in dirs.iter().enumerate() {
            match registry.add_dir(dir, priority, &wanted, parse) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    registry.problems.push(Problem { path: dir.clone(), error: error.to_string() });
                }
                _ => {}
            }
        }
        registry
    }

    fn add_dir(
        &mut self,
        dir: &Path,
        priority: usize,
        wanted: impl Fn(&[u8]) -> bool,
        parse: Parse,
    ) -> io::Result<()> {
        let (names, handle) = (candidates_in(dir)?, File::open(dir)?);
        for name in names {
            let bytes = files::read_in(handle.as_fd(), name.as_ref(), MAX_SPEC_BYTES);
            // An empty file may be the one that was meant, cut short by its writer.
            if bytes.as_ref().is_ok_and(|bytes| !wanted(bytes) && !bytes.trim_ascii().is_empty()) {
                continue;
            }
            let path = dir.join(name);
            match bytes.map_err(Into::into).and_then(|bytes| parse_file(&path, &bytes, parse)) {
                Ok(spec) => self.add(SpecFile { path, spec, priority }),
                Err(error) => self.problems.push(Problem { path, error: format!("{error:#}") }),
            }
        }
        Ok(())
    }

    fn add(&mut self, spec_file: SpecFile) {
        let file = self.files.len();
        for (device, named) in spec_file.spec.devices.iter().enumerate() {
            let name = format!("{}={}", spec_file.spec.kind, named.name);
            let fresh = Definition { file, device, conflict: None };
            self.definitions
                .entry(name)
                .and_modify(|known| {
                    if self.files[known.file].priority == spec_file.priority {
                        known.conflict = Some((known.file, file));
                    } else {
                        (known.file, known.device) = (file, device);
                    }
                })
                .or_insert(fresh);
        }
        self.files.push(spec_file);
    }

    pub fn files(&self) -> &[SpecFile] {
        &self.files
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Every defined name, with its file or the conflict over it.
    pub fn names(&self) -> impl Iterator<Item = (&str, Result<&SpecFile>)> {
        self.definitions.iter().map(|(name, known)| (name.as_str(), self.file_of(name, known)))
    }

    /// The two files that make `name` unusable.
    pub fn conflict_over(&self, name: &str) -> Option<(&Path, &Path)> {
        let (first, second) = self.definitions.get(name)?.conflict?;
        Some((&self.files[first].path, &self.files[second].path))
    }

    /// `None` if no file defines the name, and an error if two do.
    pub fn file_for(&self, name: &QualifiedName) -> Option<Result<&SpecFile>> {
        let (key, known) = self.definitions.get_key_value(&name.to_string())?;
        Some(self.file_of(key, known))
    }

    /// For each name, its file and its edits. A file's common edits come with its first device.
    pub fn edits_for(&self, names: &[QualifiedName]) -> Result<Vec<(&SpecFile, ContainerEdits)>> {
        let mut used_files = HashSet::new();
        let resolve = |name: &QualifiedName| {
            let Some((key, known)) = self.definitions.get_key_value(&name.to_string()) else {
                bail!("{name}: {}", self.why_unresolved(name));
            };
            let file = self.file_of(key, known)?;
            let mut edits = ContainerEdits::default();
            if used_files.insert(known.file) {
                edits.append(file.spec.container_edits.clone());
            }
            edits.append(file.spec.devices[known.device].container_edits.clone());
            Ok((file, edits))
        };
        names.iter().map(resolve).collect()
    }

    fn file_of(&self, name: &str, known: &Definition) -> Result<&SpecFile> {
        if let Some((first, second)) = known.conflict {
            bail!(
                "{name} is defined by both {} and {}; remove it from one",
                self.files[first].path.display(),
                self.files[second].path.display()
            );
        }
        Ok(&self.files[known.file])
    }

    fn why_unresolved(&self, name: &QualifiedName) -> String {
        const SHOWN_NAMES: usize = 12;
        let dirs: Vec<_> = self.dirs.iter().map(|dir| dir.to_string_lossy()).collect();
        let mut reason = format!("no CDI spec defines it (searched {})", dirs.join(", "));
        let of_vendor = |file: &&SpecFile| file.spec.kind.split('/').next() == Some(name.vendor());
        for SpecFile { path, spec, .. } in self.files.iter().filter(of_vendor) {
            let mut names: Vec<&str> =
                spec.devices.iter().take(SHOWN_NAMES).map(|device| &*device.name).collect();
            names.extend((spec.devices.len() > SHOWN_NAMES).then_some("..."));
            reason += &format!("; {} has only {}={}", path.display(), spec.kind, names.join(","));
        }
        for problem in &self.problems {
            reason += &format!("; {problem}");
        }
        reason + "; correct the name or the spec (`gpushimctl list` shows the names)"
    }
}

/// The sorted names that look like a spec's.
fn candidates_in(dir: &Path) -> io::Result<Vec<OsString>> {
    let is_near = |name: &OsString| {
        let extension = Path::new(name).extension().unwrap_or_default();
        ["json", "yaml", "yml"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    let entries = fs::read_dir(dir)?.flatten();
    let files = entries.filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names: Vec<_> = files.map(|entry| entry.file_name()).filter(is_near).collect();
    names.sort();
    Ok(names)
}

fn parse_file(path: &Path, bytes: &[u8], parse: Parse) -> Result<Spec> {
    // The engines skip such a file without a word, and we must agree with them on what a name means.
    if !path.extension().is_some_and(|extension| extension == "json" || extension == "yaml") {
        bail!("only names that end in .json or .yaml are read; rename it");
    }
    parse(path, bytes)
}
