//! Container state: what gpushim added to one container, kept for `exec` and `inspect`.
//!
//! Engines build the process for an `exec` from their copy of the configuration, which has none of
//! gpushim's additions.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use gpushim_config::PciAddress;
use serde::{Deserialize, Serialize};

use super::checkpoint::Resources;
use super::decision::Decision;
use super::hash::stable_hash;
use crate::vendor::Vendor;

pub const FORMAT: u32 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub struct ContainerState {
    pub format: u32,
    pub id: String,
    /// The low-level runtime and its `--root`, which can be asked for the container's process.
    pub runtime: PathBuf,
    pub runtime_root: Option<PathBuf>,
    pub decisions: Vec<Decision>,
    /// The path of the container's `config.json`.
    pub config: PathBuf,
    /// Equals the one in the container's poststop hook, unless the state is from another start with the
    /// same ID. Earlier releases did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    /// What a restore must give the container again. Earlier releases did not store it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    #[serde(flatten)]
    pub process: ProcessSettings,
}

impl ContainerState {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let state: Self = serde_json::from_slice(bytes)?;
        ensure!(state.format == FORMAT, "it is from a newer gpushim");
        Ok(state)
    }
}

/// What every process of the container needs, including one that `exec` starts later.
#[derive(Debug, Deserialize, Serialize)]
pub struct ProcessSettings {
    pub env: Vec<Variable>,
    pub visibility: Option<Visibility>,
    pub memlock: Option<u64>,
    pub groups: Vec<u32>,
}

/// A variable that gpushim set.
#[derive(Debug, Deserialize, Serialize)]
pub struct Variable {
    pub name: String,
    /// The value that the engine had given it.
    pub before: Option<String>,
    pub after: String,
}

/// The own GPUs of a container that can open other GPUs too.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Visibility {
    pub vendor: Vendor,
    /// In the order in which the vendor's compute library counts them.
    pub own: Vec<OwnGpu>,
    /// The cards that the ordinals in `own` count. Earlier releases did not store them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub counted: Vec<PciAddress>,
    /// A GPU may have failed since the start, so an ordinal could name a peer. Each `exec` finds
    /// this out for itself.
    #[serde(skip)]
    pub may_have_shifted: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct OwnGpu {
    pub uuid: String,
    /// The ordinal or UUID that names this GPU in the container's visibility variable.
    pub name: String,
}

/// Where the state of the containers under one runtime `--root` is kept.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StateLocation {
    pub state_dir: PathBuf,
    /// The hash of `--root`, with which each file name starts. An ID is unique only within one root.
    pub scope: String,
}

impl StateLocation {
    /// `runtime_root` must be absolute.
    pub fn new(state_dir: PathBuf, runtime_root: Option<&Path>) -> Self {
        let root: PathBuf = runtime_root.into_iter().flat_map(Path::components).collect();
        Self { state_dir, scope: stable_hash(root.as_os_str().as_encoded_bytes()) }
    }

    /// Tells a container from every other on the host.
    pub fn key(&self, id: &str) -> String {
        format!("{}-{}", self.scope, stable_hash(id.as_bytes()))
    }
}
