//! gpushim's entry among the runtimes in an engine's JSON or TOML file.

use anyhow::Result;
use gpushim_host::log::PassOver;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::format::Format;
use super::key::{Key, Setting};

/// Where the entry is in the file. Receipts store this type.
#[derive(Clone, Deserialize, Serialize)]
pub struct Registration {
    pub format: Format,
    /// The table of all runtimes.
    pub runtimes: Key,
    /// gpushim's name in that table.
    pub name: String,
    /// The key, relative to the entry, whose value is the path of the binary.
    pub program: Key,
    /// The key whose value is the name of the engine's default runtime.
    pub default: Key,
}

impl Registration {
    pub fn entry(&self) -> Key {
        self.runtimes.join(&[&self.name])
    }

    /// Removes the entry from `text`, which someone has edited since the install changed the file
    /// from `before` to `after`. Other settings that the install added, such as `version`, stay,
    /// because the later edits may depend on them.
    pub fn remove(&self, text: &str, before: &str, after: &str) -> Result<String> {
        let current = self.format.parse(text)?;
        let before = self.format.parse(before)?;
        let after = self.format.parse(after)?;

        let is_new_entry = self.entry().get(&before).is_null();
        let mut settings = if is_new_entry {
            vec![(self.entry(), Value::Null)]
        } else {
            self.restore_entry(&current, &before, &after)
        };
        // An engine does not start if its default runtime is missing, so the default is restored
        // whenever the entry is removed, even if it was the user who made gpushim the default.
        let is_default_in = |document: &Value| *self.default.get(document) == *self.name;
        if is_default_in(&current) && (is_new_entry || is_default_in(&after)) {
            settings.push((self.default.clone(), self.default.get(&before).clone()));
        }
        let text = self.format.edit(text, &settings)?;

        let is_new_table = self.runtimes.get(&before).is_null();
        if is_new_table && *self.runtimes.get(&self.format.parse(&text)?) == json!({}) {
            return self.format.edit(&text, &[(self.runtimes.clone(), Value::Null)]);
        }
        Ok(text)
    }

    /// Restores an entry that the install overwrote, except for keys that have been edited since.
    fn restore_entry(&self, current: &Value, before: &Value, after: &Value) -> Vec<Setting> {
        let entry = self.entry();
        let mut settings = Vec::new();
        for document in [before, after] {
            for (key, _) in entry.flatten(entry.get(document)) {
                if key.get(current) == key.get(after) {
                    let old_value = key.get(before).clone();
                    settings.push((key, old_value));
                }
            }
        }
        settings
    }

    /// If the entry that was written in `installed` no longer works in `text`, says why.
    pub fn problem(&self, text: &str, installed: &str) -> Option<&'static str> {
        let parse =
            |text| self.format.parse(text).pass_over("cannot parse an engine's configuration");
        let current = parse(text).unwrap_or_default();
        let installed = parse(installed).unwrap_or_default();
        let entry = self.entry().get(&current);
        if self.program.get(entry) != self.program.get(self.entry().get(&installed)) {
            return Some("no longer names gpushim");
        }
        let uses_systemd = |runtime: &Value| runtime["options"]["SystemdCgroup"] == true;
        let differ = |document: &Value| {
            let runc = self.runtimes.join(&["runc"]).get(document);
            !runc.is_null() && uses_systemd(runc) != uses_systemd(self.entry().get(document))
        };
        // They differ from the start if the entry is a copy of a default runtime other than runc.
        if differ(&current) && !differ(&installed) {
            return Some("gives gpushim and runc different cgroup drivers");
        }
        None
    }
}
