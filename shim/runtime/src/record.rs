//! What we added to each container, kept for `inspect` and `exec`: engines build an exec's process
//! from their own copy of the configuration, which has none of it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpushim_cdi::bundle::Env;
use gpushim_cdi::files::{self, Access};
use serde::{Deserialize, Serialize};

use crate::container::Container;
use crate::plan::visibility::Visibility;
use crate::plan::{Decision, Plan};
use crate::state;
use crate::sys::names_in;

const FORMAT: u32 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub struct Record {
    format: u32,
    pub id: String,
    /// The low-level runtime and its `--root`, which know the container's process.
    pub runtime: PathBuf,
    pub runtime_root: Option<PathBuf>,
    pub decisions: Vec<Decision>,
    /// The container's `config.json`.
    config: PathBuf,
    pub env: Vec<Variable>,
    pub visibility: Option<Visibility>,
    pub memlock: Option<u64>,
    pub groups: Vec<u32>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Variable {
    pub name: String,
    /// The engine's value.
    pub before: Option<String>,
    pub after: String,
}

impl Record {
    pub fn new(
        id: &str,
        runtime: (&Path, Option<&Path>),
        plan: &Plan,
        container: &Container,
        config: &Path,
    ) -> Result<Self> {
        let mut added = Env::default();
        added.set_all(&plan.edits.env);
        let env = added.0.iter().map(|entry| Env::split(entry)).map(|(name, after)| Variable {
            name: name.into(),
            before: container.bundle.process.env.get(name).map(String::from),
            after: after.into(),
        });
        Ok(Self {
            format: FORMAT,
            id: id.into(),
            runtime: runtime.0.into(),
            runtime_root: runtime.1.map(std::path::absolute).transpose()?,
            decisions: plan.decisions.clone(),
            config: std::path::absolute(config)?,
            env: env.collect(),
            visibility: plan.visibility.clone(),
            memlock: plan.memlock,
            groups: plan.edits.additional_gids.clone(),
        })
    }
}

/// The records of the containers under one `--root`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Records {
    pub state_dir: PathBuf,
    scope: String,
}

impl Records {
    pub fn under(runtime_root: Option<&Path>) -> Result<Self> {
        let root: PathBuf = match runtime_root {
            Some(root) => std::path::absolute(root)?.components().collect(),
            None => PathBuf::new(),
        };
        Ok(Self { state_dir: state::dir()?, scope: state::name_for(root.as_os_str().as_bytes()) })
    }

    /// Tells a container from every other on the node.
    pub fn key(&self, id: &str) -> String {
        format!("{}-{}", self.scope, state::name_for(id.as_bytes()))
    }

    fn dir(&self) -> PathBuf {
        self.state_dir.join("containers")
    }

    fn path(&self, id: &str) -> PathBuf {
        self.dir().join(self.key(id))
    }

    /// Those under every root.
    pub fn all(&self) -> Vec<Record> {
        names_in(self.dir()).iter().filter_map(|name| read(&self.dir().join(name)).ok()?).collect()
    }

    pub fn has(&self, id: &str) -> bool {
        self.path(id).exists()
    }

    pub fn read(&self, id: &str) -> Result<Option<Record>> {
        let path = self.path(id);
        read(&path).with_context(|| {
            format!("cannot read {}, which says what the container has; restart it", path.display())
        })
    }

    pub fn write(&self, id: &str, record: &Record) -> Result<()> {
        state::create_dir(&self.dir(), 0o700)?;
        files::replace(&self.path(id), &serde_json::to_vec(record)?, Access::PRIVATE)
            .with_context(|| format!("cannot write to {}", self.dir().display()))
    }

    pub fn remove(&self, id: &str) {
        let _ = fs::remove_file(self.path(id));
    }

    /// Removes the records of creates that failed too early for the poststop hook.
    pub fn sweep(&self, stopped_id: &str) {
        // Each stop looks at those that follow its own, or stopping all would read each many times.
        const LOOKS: usize = 16;
        files::sweep_at(&self.dir());
        let (mut names, own) = (names_in(self.dir()), self.key(stopped_id));
        names.retain(|name| name.starts_with(&self.scope));
        let (before, after) = names.split_at(names.partition_point(|name| *name < own));
        for name in after.iter().chain(before).take(LOOKS) {
            let path = self.dir().join(name);
            if let Ok(Some(record)) = read(&path)
                && record.config.try_exists().is_ok_and(|exists| !exists)
            {
                let _ = fs::remove_file(path);
            }
        }
    }
}

fn read(path: &Path) -> Result<Option<Record>> {
    let record: Record = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => serde_json::from_slice(&bytes?)?,
    };
    ensure!(record.format == FORMAT, "it is from a newer gpushim");
    Ok(Some(record))
}
