//! The backup that is kept beside an edited `config.json`.
//!
//! A bundle that is started again is edited from its original. A second edit on top of the first
//! would mistake the peers that the first had added for GPUs that the engine had given.

use anyhow::{Result, ensure};
use gpushim_cdi::bundle::{View, revert};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The annotation that marks a `config.json` as edited. Its value is the backup's file name.
pub const ANNOTATION: &str = "io.gpushim.history";
/// Edits alternate between the two names. A new backup then never overwrites the one that
/// `config.json` still names, and a kill between the two writes leaves a pair that agrees.
pub const FILE_NAMES: [&str; 2] = ["gpushim-history-1.json", "gpushim-history-2.json"];
const FORMAT: u32 = 1;

/// A `config.json` before and after gpushim's edit.
#[derive(Deserialize, Serialize)]
pub struct Backup<'a> {
    format: u32,
    #[serde(borrow)]
    original: &'a RawValue,
    #[serde(borrow)]
    edited: &'a RawValue,
}

impl<'a> Backup<'a> {
    pub fn new(original: &'a RawValue, edited: &'a RawValue) -> Self {
        Self { format: FORMAT, original, edited }
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let backup: Self = serde_json::from_slice(bytes)?;
        ensure!(backup.format == FORMAT, "it is from a newer gpushim");
        Ok(backup)
    }

    /// Returns `current` without gpushim's edit, and with any change that others have made since.
    pub fn undo_edit(&self, current: &[u8]) -> Result<Vec<u8>> {
        let original = revert(serde_json::from_slice(current)?, self.edited, Some(self.original))?;
        Ok(original.unwrap_or_default().get().into())
    }
}

/// The file name of the bundle's backup, if gpushim has edited it.
pub fn file_name_in(bundle: &View) -> Option<&'static str> {
    let named = bundle.annotations.get(ANNOTATION)?;
    FILE_NAMES.into_iter().find(|name| name == named)
}
