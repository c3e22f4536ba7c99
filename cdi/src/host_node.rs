//! Completing a device node from the host's.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{major, minor};

use crate::{DeviceNode, NodeType};

impl DeviceNode {
    pub fn on_host(&self) -> &Path {
        self.host_path.as_deref().unwrap_or(&self.path)
    }

    /// Takes the type, numbers and mode from the host's node.
    ///
    /// Dynamic majors change each time a module loads, so the numbers in a spec count only where
    /// the host has no such node to ask. Returns what the host says of its node.
    pub fn read_live(&mut self) -> Result<Option<Metadata>> {
        let stands_alone = self.node_type.is_some_and(|t| self.major != 0 || t == NodeType::Fifo);
        let (live_type, metadata) = match inspect(self.on_host()) {
            Ok(found) => found,
            Err(_) if stands_alone => return Ok(None),
            Err(error) => return Err(error.context(self.on_host().display().to_string())),
        };
        self.file_mode.get_or_insert(metadata.mode() & 0o7777);
        if *self.node_type.get_or_insert(live_type) != live_type {
            ensure!(stands_alone, "{}: the host's node has another type", self.on_host().display());
        } else if live_type != NodeType::Fifo {
            self.major = major(metadata.rdev()).try_into()?;
            self.minor = minor(metadata.rdev()).try_into()?;
        }
        Ok(Some(metadata))
    }
}

fn inspect(path: &Path) -> Result<(NodeType, Metadata)> {
    let metadata = path.metadata().context("no device node there")?;
    let node_type = match metadata.file_type() {
        kind if kind.is_char_device() => NodeType::Char,
        kind if kind.is_block_device() => NodeType::Block,
        kind if kind.is_fifo() => NodeType::Fifo,
        _ => bail!("it is not a device node"),
    };
    Ok((node_type, metadata))
}
