//! What the engines' planners share: their options, their result, and registering a runtime.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;

use super::layers::{Layer, default_flag};
use super::setup::Setup;
use crate::install::change::Change;
use crate::install::engine::Engine;
use crate::install::key::Setting;

/// What the user asked to install.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// The file to change, or enroot's directory.
    pub config: &'a Path,
    /// The path of the `gpushim` binary.
    pub program: &'a str,
    /// The runtime's name in the engine.
    pub name: &'a str,
    /// Whether to make it the engine's default runtime.
    pub default: bool,
}

pub struct Plan {
    pub changes: Vec<Change>,
    /// Advice to print after the install.
    pub notes: Vec<String>,
}

impl Options<'_> {
    /// The change that applies `settings` and then registers a runtime with the keys of `entry`.
    pub fn register(&self, layer: &Layer, entry: &Value, mut settings: Vec<Setting>) -> Change {
        let registration = layer.registration.clone();
        settings.extend(registration.entry().flatten(entry));
        if self.default {
            settings.push((registration.default.clone(), self.name.into()));
        }
        Change::Settings { path: layer.file.path.clone(), registration, settings }
    }

    /// The layer of `config`, and each later one that would otherwise override the install.
    pub fn targets<'l>(&self, layers: &'l [Layer<'l>]) -> impl Iterator<Item = &'l Layer<'l>> {
        layers.iter().skip_while(|layer| layer.file.path != self.config).filter(|layer| {
            layer.file.path == self.config
                || !layer.entry().is_null()
                || (self.default && layer.default().is_some())
        })
    }

    /// The options for the engine's files, which leave the default runtime to a flag that names it.
    /// Docker does not start with a default in both places, and CRI-O ignores the file's.
    pub fn beside_flags(&self, engine: Engine, setup: &Setup) -> Result<Self> {
        let Some(flag) = default_flag(engine, &setup.launch) else { return Ok(*self) };
        if self.default && flag.value != self.name {
            bail!(
                "{engine} is started with {flag}, which conflicts with a default runtime in this \
                 file; {}, or leave out --default",
                flag.removal()
            );
        }
        Ok(Self { default: false, ..*self })
    }

    /// The note that tells a Kubernetes user how to select the runtime.
    pub fn runtime_class_note(&self) -> String {
        format!("Pods use it through a RuntimeClass with the handler {}.", self.name)
    }
}
