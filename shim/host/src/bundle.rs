//! A bundle's `config.json` on disk, with the backup from which an earlier edit is undone.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::bundle::{Document, View};
use gpushim_core::container::{Container, engine};
use gpushim_core::wire::backup::{self, Backup};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use serde_json::value::{RawValue, to_raw_value};

use crate::bundle_lock::BundleLock;
use crate::system::files;
use crate::system::replace::{Access, replace, replace_after, sweep};

pub const MAX_CONFIG_BYTES: u64 = 16 << 20;
pub(crate) const MAX_BACKUP_BYTES: u64 = 4 * MAX_CONFIG_BYTES;

pub struct Bundle {
    /// The container as its engine made it, without any earlier edit by gpushim.
    pub container: Container,
    /// The absolute path of `config.json`.
    pub config: PathBuf,
    original: Vec<u8>,
    earlier_edit: Option<EarlierEdit>,
}

struct EarlierEdit {
    backup_name: &'static str,
    on_disk: Vec<u8>,
}

pub fn read_config(config: &Path) -> Result<Vec<u8>> {
    files::read(config, MAX_CONFIG_BYTES).with_context(|| cannot_read(config))
}

impl Bundle {
    pub fn open(dir: &Path) -> Result<Self> {
        let config = dir.join("config.json");
        Self::parse(dir, &config, &read_config(&config)?)
    }

    /// `bytes` is the content of the file `config`, which need not be in the bundle's `dir`.
    pub fn parse(dir: &Path, config: &Path, bytes: &[u8]) -> Result<Self> {
        let mut view = View::parse(bytes).with_context(|| cannot_read(config))?;
        let mut original = bytes.to_vec();
        let mut earlier_edit = None;
        if let Some(backup_name) = backup::file_name_in(&view) {
            original =
                undo_edit(config, backup_name, bytes).with_context(|| cannot_read(config))?;
            view = View::parse(&original).with_context(|| cannot_read(config))?;
            earlier_edit = Some(EarlierEdit { backup_name, on_disk: bytes.to_vec() });
        }
        let container = Container::new(view, &std::path::absolute(dir)?);
        Ok(Self { container, config: std::path::absolute(config)?, original, earlier_edit })
    }

    /// Whether the file on disk has an edit by gpushim.
    pub fn was_edited(&self) -> bool {
        self.earlier_edit.is_some()
    }

    /// The original configuration, to be edited and passed to `save`.
    pub fn document(&self) -> Result<Document> {
        Document::parse(str::from_utf8(&self.original)?)
    }

    /// Replaces `config.json` with `edited`, unless it already has exactly that content.
    pub fn save(&self, mut edited: Document, lock: &mut BundleLock) -> Result<()> {
        let mut naming_backup = |name: &str| {
            edited.set(&["annotations", backup::ANNOTATION], &name)?;
            anyhow::Ok(to_raw_value(&edited)?)
        };
        let [first, second] = backup::FILE_NAMES;
        let mut backup_name = first;
        if let Some(earlier) = &self.earlier_edit {
            if naming_backup(earlier.backup_name)?.get().as_bytes() == earlier.on_disk {
                return Ok(());
            }
            if earlier.backup_name == first {
                backup_name = second;
            }
        }
        lock.wait_for_claims()?;
        self.write_with_backup(&naming_backup(backup_name)?, backup_name, lock)
            .with_context(|| self.cannot_write())
    }

    /// Takes an earlier edit back out, if there is one.
    pub fn restore(&self, lock: &mut BundleLock) -> Result<()> {
        if self.earlier_edit.is_none() {
            return Ok(());
        }
        lock.wait_for_claims()?;
        self.write(&self.original, lock).with_context(|| self.cannot_write())
    }

    fn write_with_backup(
        &self,
        edited: &RawValue,
        backup_name: &str,
        lock: &mut BundleLock,
    ) -> Result<()> {
        let backup =
            serde_json::to_vec(&Backup::new(serde_json::from_slice(&self.original)?, edited))?;
        let backup_path = self.config.with_file_name(backup_name);
        sweep(&self.config.with_file_name(""));
        replace(&backup_path, &backup, self.access()?)?;
        self.write(edited.get().as_bytes(), lock).inspect_err(|_| files::discard(&backup_path))
    }

    fn write(&self, bytes: &[u8], lock: &mut BundleLock) -> Result<()> {
        *lock = replace_after(&self.config, bytes, self.access()?, |new| lock.successor(new))?;
        // Podman writes an imported container's edited file again at each start, so its backup must stay.
        if let Some(earlier) = &self.earlier_edit
            && !engine::made_bundle(&self.container.dir)
        {
            files::discard(&self.config.with_file_name(earlier.backup_name));
        }
        Ok(())
    }

    /// A user's bundle may be the only copy. Each write to it is on disk before the next begins, so that
    /// after a power cut `config.json` is whole and has the backup that it names.
    fn access(&self) -> Result<Access> {
        let access = Access::same_as(&self.config)?;
        let is_in_memory =
            || statfs(&self.config).is_ok_and(|on| on.filesystem_type() == TMPFS_MAGIC);
        let is_temporary = engine::made_bundle(&self.container.dir) || is_in_memory();
        Ok(if is_temporary { access } else { access.flushed() })
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {} (the bundle's directory must be writable)", self.config.display())
    }
}

fn undo_edit(config: &Path, backup_name: &str, current: &[u8]) -> Result<Vec<u8>> {
    let undo = || {
        let bytes = files::read(&config.with_file_name(backup_name), MAX_BACKUP_BYTES)?;
        Backup::parse(&bytes)?.undo_edit(current)
    };
    undo().with_context(|| {
        format!(
            "gpushim edited this file before, and cannot use its backup {backup_name}; copy \
             the backup into this directory, or create the bundle again"
        )
    })
}

fn cannot_read(config: &Path) -> String {
    format!("cannot read the bundle's {}", config.display())
}
