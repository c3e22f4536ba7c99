//! A receipt: the stored account of what one install changed, from which `uninstall` works.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::edit::Edit;
use super::engine::{DEFAULT_NAME, Engine};
use super::plan::Options;

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    format: u32,
    pub engine: Engine,
    pub config: PathBuf,
    /// The `gpushim` binary that the engine was pointed at.
    pub program: PathBuf,
    /// The command-line options that would repeat this install.
    pub options: String,
    #[serde(rename = "entries")]
    pub edits: Vec<Edit>,
    /// The directories that the install created, deepest first.
    pub made_dirs: Vec<PathBuf>,
}

impl Receipt {
    pub fn new(
        engine: Engine,
        options: &Options,
        edits: Vec<Edit>,
        mut made_dirs: Vec<PathBuf>,
    ) -> Self {
        made_dirs.sort_by(|a, b| b.cmp(a));
        made_dirs.dedup();
        let default = if options.default { " --default" } else { "" };
        Self {
            format: FORMAT,
            engine,
            config: options.config.into(),
            program: options.program.into(),
            options: format!("--name {}{default}", options.name),
            edits,
            made_dirs,
        }
    }

    /// The options of the install.
    pub fn options(&self) -> Options<'_> {
        let words: Vec<_> = self.options.split(' ').collect();
        Options {
            config: &self.config,
            program: self.program.to_str().unwrap_or_default(),
            name: words.get(1).unwrap_or(&DEFAULT_NAME),
            default: words.get(2) == Some(&"--default"),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let receipt: Self = serde_json::from_slice(bytes)?;
        ensure!(receipt.format == FORMAT, "it is from a newer gpushim");
        Ok(receipt)
    }
}
