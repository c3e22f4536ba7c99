//! The OCI state, which the runtime writes to a hook's standard input.

use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result};
use gpushim_core::container::Container;
use gpushim_host::bundle::Bundle;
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
        Ok(Bundle::open(self.bundle.as_ref().context("the state names no bundle")?)?.container)
    }
}
