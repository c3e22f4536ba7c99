//! OCI bundles, starting from the configuration that Docker writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::report::Report;
use crate::shell::{Outcome, command, overlay, scratch_dir, write};

pub struct Bundle {
    pub dir: PathBuf,
    /// The container's ID, which is also the name of `dir`.
    pub id: String,
    /// The directory that holds what containers have written to the image.
    pub changes: PathBuf,
}

impl Bundle {
    /// Makes a bundle that runs `probe` on a new writable layer over `image`.
    pub fn new(image: &Path) -> Result<Self> {
        Self::at(scratch_dir("bundle")?, image)
    }

    /// Like `new`, but in `dir`, whose last component becomes the container's ID.
    pub fn at(dir: PathBuf, image: &Path) -> Result<Self> {
        let id = dir.file_name().context("no name")?.to_string_lossy().into_owned();
        let bundle = Self { changes: overlay(image, dir.join("rootfs"))?, dir, id };

        let mut config: Value = serde_json::from_str(include_str!("../tests/bundles/docker.json"))?;
        // Debian 12's crun refuses a version that it has not heard of.
        config["ociVersion"] = "1.0.2".into();
        // The hooks, root, binds and cgroup refer to the Docker daemon that wrote the file.
        config["hooks"] = json!({});
        config["root"]["path"] = "rootfs".into();
        config["mounts"]
            .as_array_mut()
            .context("no mounts")?
            .retain(|mount| mount["type"] != "bind");
        config["linux"]["cgroupsPath"] = format!("/{}", bundle.id).into();
        config["process"]["args"] = json!(["probe"]);
        write(bundle.config_path(), config.to_string())?;
        Ok(bundle)
    }

    /// Unmounts the root, as a growing mount table slows every later container.
    pub fn remove(self) -> Result<()> {
        nix::mount::umount(&self.root())?;
        fs::remove_dir_all(self.changes)?;
        Ok(fs::remove_dir_all(self.dir)?)
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir.join("config.json")
    }

    pub fn root(&self) -> PathBuf {
        self.dir.join("rootfs")
    }

    pub fn config(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.config_path())?)?)
    }

    pub fn edit(&self, change: impl FnOnce(&mut Value)) -> Result<&Self> {
        let mut config = self.config()?;
        change(&mut config);
        write(self.config_path(), config.to_string()).map(|()| self)
    }

    /// Makes `program` start the first hook of `stage`, in a bundle that gpushim has edited.
    pub fn wrap_hook(&self, stage: &str, program: &[&str]) -> Result<&Self> {
        self.edit(|config| {
            let hook = &mut config["hooks"][stage][0];
            let original = [&hook["path"], &hook["args"][1], &hook["args"][2]].map(Value::clone);
            let args = program.iter().copied().map(Value::from).chain(original).collect();
            (hook["path"], hook["args"]) = (program[0].into(), args);
        })
    }

    /// Appends to the list at a JSON pointer, such as `/process/env`.
    pub fn push(&self, pointer: &str, item: impl Into<Value>) -> Result<&Self> {
        self.edit(|config| {
            let list = pointer.split('/').skip(1).fold(config, |value, key| &mut value[key]);
            let mut items = list.as_array().cloned().unwrap_or_default();
            items.push(item.into());
            *list = items.into();
        })
    }

    pub fn annotate(&self, key: &str, value: &str) -> Result<&Self> {
        self.edit(|config| config["annotations"][key] = value.into())
    }

    /// Sets `gpushim/` annotations from words such as `gpus=0 peers=nvlink`.
    pub fn ask(&self, requests: &str) -> Result<&Self> {
        for (key, value) in requests.split_whitespace().filter_map(|word| word.split_once('=')) {
            self.annotate(&format!("gpushim/{key}"), value)?;
        }
        Ok(self)
    }

    pub fn env(&self, entry: &str) -> Result<&Self> {
        self.push("/process/env", entry)
    }

    pub fn script(&self, script: &str) -> Result<&Self> {
        self.edit(|config| config["process"]["args"] = json!(["sh", "-c", script]))
    }

    /// Drops the namespace of this type, or with a path, joins that one.
    pub fn share_namespace(&self, kind: &str, path: Option<&str>) -> Result<&Self> {
        self.edit(|config| {
            if let Some(namespaces) = config["linux"]["namespaces"].as_array_mut() {
                namespaces.retain(|namespace| namespace["type"] != kind);
                namespaces.extend(path.map(|path| json!({ "type": kind, "path": path })));
            }
        })
    }

    /// Returns the command `words`, which are a runtime and a verb, for this bundle and its ID.
    pub fn command(&self, words: &str) -> Command {
        let mut command = command(words);
        command.arg("--bundle").arg(&self.dir).arg(&self.id);
        command
    }

    /// Runs the container through the shim, and returns what it printed.
    pub fn run(&self) -> Result<String> {
        self.command("gpushim run").succeed()
    }

    /// Runs the container, which must end with `probe`.
    pub fn probe(&self) -> Result<Report> {
        self.run()?.parse()
    }

    /// Starts the container in the background. It is killed when the host ends.
    pub fn start(&self, runtime: &str) -> Result<()> {
        // The output goes to a file, because a pipe would stay open while the container runs.
        let log = self.dir.join("output");
        let file = fs::File::create(&log)?;
        let mut run = self.command(&format!("{runtime} run --detach"));
        let status = run.stdout(file.try_clone()?).stderr(file).status()?;
        anyhow::ensure!(status.success(), "{run:?}: {}", fs::read_to_string(log)?);
        Ok(())
    }
}
