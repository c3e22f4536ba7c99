//! A host in memory, on which the real planners and edits run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::install::content::{Content, text_of};
use crate::install::edit::Edit;
use crate::install::engine::Engine;
use crate::install::format::Format;
use crate::install::plan::{
    ConfigFile, Options, Plan, Setup, containerd, crio, docker, enroot, k3s, podman, slurm,
};

pub const PROGRAM: &str = "/usr/bin/gpushim";
pub const K3S_GENERATED: &str = "/k3s/config.toml";

/// The path that the tests install into.
pub fn config_of(engine: Engine) -> &'static str {
    match engine {
        Engine::Docker => "/etc/docker/daemon.json",
        Engine::Podman => "/etc/containers/containers.conf",
        Engine::Containerd => containerd::MAIN_FILE,
        Engine::K3s => "/k3s/config-v3.toml.tmpl",
        Engine::Crio => "/etc/crio/crio.conf.d/99-gpushim.conf",
        Engine::Enroot => "/etc/enroot",
        Engine::Slurm => "/etc/slurm/oci.conf",
    }
}

/// The options of `gpushimctl install ENGINE`.
pub fn options(engine: Engine) -> Options<'static> {
    Options {
        config: config_of(engine).as_ref(),
        program: PROGRAM,
        name: "gpushim",
        default: false,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host(pub BTreeMap<PathBuf, Content>);

impl Host {
    pub fn with(files: &[(&str, &str)]) -> Self {
        let mut host = Self::default();
        for (path, text) in files {
            host.write(path, text, 0o644);
        }
        host
    }

    pub fn write(&mut self, path: &str, text: &str, mode: u32) {
        self.0.insert(path.into(), Content::File { text: text.into(), mode });
    }

    pub fn get(&self, path: impl AsRef<Path>) -> Option<&Content> {
        self.0.get(path.as_ref())
    }

    pub fn text(&self, path: impl AsRef<Path>) -> String {
        text_of(self.get(path))
    }

    /// The engine's configuration file, parsed.
    pub fn document(&self, engine: Engine) -> Value {
        Format::of(engine).parse(&self.text(config_of(engine))).unwrap()
    }

    pub fn install(&mut self, engine: Engine, options: &Options) -> Result<Vec<Edit>> {
        let mut edits = Vec::new();
        for change in self.plan(engine, options)?.changes {
            let path = change.path().to_owned();
            let edit = Edit::new(&path, self.get(&path).cloned(), change)?;
            self.set(path, edit.after.clone());
            edits.push(edit);
        }
        Ok(edits)
    }

    pub fn uninstall(&mut self, edits: &[Edit]) {
        for edit in edits {
            self.set(edit.path.clone(), edit.undo(self.get(&edit.path).cloned()).unwrap());
        }
    }

    /// What `doctor` would say about an install.
    pub fn problem(&self, edits: &[Edit]) -> Option<&'static str> {
        edits.iter().find_map(|edit| edit.problem(self.get(&edit.path)))
    }

    fn set(&mut self, path: PathBuf, content: Option<Content>) {
        match content {
            Some(content) => self.0.insert(path, content),
            None => self.0.remove(&path),
        };
    }

    fn plan(&self, engine: Engine, options: &Options) -> Result<Plan> {
        let config = options.config;
        let (text, setup) = (self.text(config), self.setup(engine, config)?);
        match engine {
            Engine::Docker => {
                let hook = match self.get(docker::hook_path()) {
                    Some(_) => docker::Hook::ScriptOrLink,
                    None => docker::Hook::Missing,
                };
                let facts = docker::Facts { is_root: true, hook, hook_on_path: None };
                docker::plan(options, &setup, &facts)
            }
            Engine::Podman => Ok(podman::plan(options, &setup)),
            Engine::Containerd => containerd::plan(options, &setup),
            Engine::K3s => k3s::plan(options, &text, &setup),
            Engine::Crio => crio::plan(options, &setup),
            Engine::Enroot => {
                let paths = enroot::STOCK_HOOKS.iter().map(|hook| config.join(hook));
                let hooks = paths.filter_map(|path| Some((path.clone(), self.get(path)?.clone())));
                let facts = enroot::Facts {
                    stock_hooks: hooks.collect(),
                    system_dir: config.into(),
                    system_hooks_run: false,
                };
                enroot::plan(options, &facts)
            }
            Engine::Slurm => slurm::plan(
                options,
                &slurm::Facts { text, includes: Vec::new(), launch: setup.launch },
            ),
        }
    }

    /// The engine's main file, and then its drop-ins.
    pub fn setup(&self, engine: Engine, config: &Path) -> Result<Setup> {
        let (main, dir) = match engine {
            Engine::Docker | Engine::Podman => (config_of(engine), "/none"),
            Engine::Containerd => (containerd::MAIN_FILE, "/etc/containerd/conf.d"),
            Engine::K3s => (K3S_GENERATED, "/k3s/config-v3.toml.d"),
            Engine::Crio => ("/etc/crio/crio.conf", "/etc/crio/crio.conf.d"),
            Engine::Enroot | Engine::Slurm => return Ok(Setup::default()),
        };
        let all: BTreeSet<&Path> = self.0.keys().map(PathBuf::as_path).chain([config]).collect();
        let mut setup = Setup::default();
        for top in [main, dir] {
            for path in all.iter().filter(|path| path.starts_with(top)) {
                let document = Format::of(engine).parse(&self.text(path))?;
                setup.files.push(ConfigFile { path: path.into(), document });
            }
        }
        Ok(setup)
    }
}
