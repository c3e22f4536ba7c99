//! A set of spec files, and which of them defines each device name.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::Serialize;

use crate::name::QualifiedName;
use crate::spec::{ContainerEdits, Spec};

#[derive(Debug)]
pub struct SpecFile {
    pub path: PathBuf,
    pub spec: Spec,
    /// The index of the file's directory in the search list. A later directory wins.
    pub priority: usize,
}

/// A file or directory that could not be read, and was skipped.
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
    /// Two files in one directory that both define the name. As in the reference library, that makes
    /// the name unusable, even if a later directory defines it too.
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
    /// An empty registry for the spec files of `dirs`, which are named in messages.
    pub fn new(dirs: &[PathBuf]) -> Self {
        Self { dirs: dirs.to_vec(), ..Self::default() }
    }

    pub fn add_problem(&mut self, path: PathBuf, error: &anyhow::Error) {
        self.problems.push(Problem { path, error: format!("{error:#}") });
    }

    /// Files must be added in order of priority, lowest first.
    pub fn add(&mut self, spec_file: SpecFile) {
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

    /// The file that defines `name`: `None` if there is no such file, and an error if there are two.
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
