//! The OCI state, which the runtime writes to a hook's standard input.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::bundle::View;
use gpushim_core::container::Container;
use gpushim_host::bundle::{Bundle, read_config};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct OciState {
    pub id: String,
    pub pid: Option<i32>,
    bundle: Option<PathBuf>,
}

impl OciState {
    pub fn read() -> Result<Self> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        serde_json::from_slice(&bytes).context("cannot read the container's state")
    }

    pub fn container(&self) -> Result<Container> {
        Ok(Bundle::open(self.bundle_dir()?)?.container)
    }

    /// Unlike `container`, this includes gpushim's edits.
    pub fn edited_container(&self) -> Result<Container> {
        let dir = self.bundle_dir()?;
        let bundle = View::parse(&read_config(&dir.join("config.json"))?);
        Ok(Container::new(bundle.context("cannot read the bundle")?, dir))
    }

    fn bundle_dir(&self) -> Result<&Path> {
        self.bundle.as_deref().context("the state names no bundle")
    }
}
