//! `config.json` on disk, and the history beside it that lets an edit be made again from the
//! original, where a second edit on top of the first would count its peers as own GPUs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::revert::revert;
use super::{Document, View};
use crate::files::{self, Access};

pub const MAX_CONFIG_BYTES: u64 = 16 << 20;

/// Marks our output, and names its history file.
const MARK: &str = "io.gpushim.history";
/// A new history never overwrites the one that `config.json` still names, so a kill between the
/// two writes leaves a pair that agrees.
const HISTORY_NAMES: [&str; 2] = ["gpushim-history-1.json", "gpushim-history-2.json"];
const HISTORY_FORMAT: u32 = 1;

#[derive(Deserialize)]
struct History<'a> {
    format: u32,
    #[serde(borrow)]
    original: &'a RawValue,
    #[serde(borrow)]
    edited: &'a RawValue,
}

impl History<'_> {
    /// Joins two JSON texts. Serializing would parse and copy both once more.
    fn write(path: &Path, original: &[u8], edited: &[u8], access: Access) -> io::Result<()> {
        let start = format!(r#"{{"format":{HISTORY_FORMAT},"original":"#);
        let parts = [start.as_bytes(), original, br#","edited":"#, edited, b"}"];
        files::replace_with_parts(path, &parts, access)
    }
}

pub struct Bundle {
    path: PathBuf,
    /// The configuration without any earlier edit of ours.
    original: Vec<u8>,
    earlier: Option<EarlierEdit>,
}

struct EarlierEdit {
    history_name: &'static str,
    on_disk: Vec<u8>,
}

impl Bundle {
    /// `bytes` is the content of the configuration at `path`, and `view` is what they parse to.
    /// The view becomes the original's.
    pub fn new(path: &Path, bytes: Vec<u8>, view: &mut View) -> Result<Self> {
        let mark = view.annotations.get(MARK).map(String::as_str);
        let Some(history_name) = HISTORY_NAMES.into_iter().find(|name| Some(*name) == mark) else {
            return Ok(Self { path: path.into(), original: bytes, earlier: None });
        };
        let original = recover(&path.with_file_name(history_name), &bytes).with_context(|| {
            format!(
                "gpushim edited this file before and needs {history_name} beside it to do so \
                 again; copy that along, or make the bundle anew"
            )
        })?;
        *view = View::parse(&original)?;
        let earlier = Some(EarlierEdit { history_name, on_disk: bytes });
        Ok(Self { path: path.into(), original, earlier })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The original, to be edited and handed to `save`.
    pub fn document(&self) -> Result<Document<'_>> {
        Document::parse(str::from_utf8(&self.original)?)
    }

    /// Replaces the file with `edited`, unless it holds just that already.
    pub fn save(&self, mut edited: Document) -> Result<()> {
        let mut marked = |history_name: &str| {
            edited.set(&["annotations", MARK], &history_name)?;
            anyhow::Ok(edited.to_text().into_bytes())
        };
        let mut history_name = HISTORY_NAMES[0];
        if let Some(earlier) = &self.earlier {
            if marked(earlier.history_name)? == earlier.on_disk {
                return Ok(());
            }
            history_name = HISTORY_NAMES[usize::from(earlier.history_name == history_name)];
        }
        let bytes = marked(history_name)?;
        let (history_path, access) =
            (self.path.with_file_name(history_name), Access::same_as(&self.path)?);
        files::sweep_at(&self.path.with_file_name("."));
        History::write(&history_path, &self.original, &bytes, access)?;
        self.write(&bytes, access).inspect_err(|_| {
            let _ = fs::remove_file(&history_path);
        })
    }

    /// Takes an earlier edit back out, if there is one.
    pub fn restore(&self) -> Result<()> {
        match self.earlier {
            Some(_) => self.write(&self.original, Access::same_as(&self.path)?),
            None => Ok(()),
        }
    }

    fn write(&self, bytes: &[u8], access: Access) -> Result<()> {
        files::replace(&self.path, bytes, access)?;
        if let Some(earlier) = &self.earlier {
            let _ = fs::remove_file(self.path.with_file_name(earlier.history_name));
        }
        Ok(())
    }
}

fn recover(history_path: &Path, current: &[u8]) -> Result<Vec<u8>> {
    let bytes = files::read(history_path, 4 * MAX_CONFIG_BYTES)?;
    let history: History = serde_json::from_slice(&bytes)?;
    ensure!(history.format == HISTORY_FORMAT, "it is from a newer gpushim");
    let original =
        revert(serde_json::from_slice(current)?, history.edited, Some(history.original))?;
    Ok(original.unwrap_or_default().get().into())
}
