//! A runtime's entry in an engine's file of settings.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::settings::{Format, Key};

#[derive(Clone, Deserialize, Serialize)]
pub struct Registration {
    pub format: Format,
    /// The table of all runtimes, and our name in it.
    pub runtimes: Key,
    pub name: String,
    /// Below our entry: the key that names the program.
    pub program: Vec<String>,
    /// The key that names the engine's default runtime.
    pub default: Key,
}

impl Registration {
    pub fn entry(&self) -> Key {
        self.runtimes.join(&[&self.name])
    }

    fn program_in<'a>(&self, document: &'a Value) -> &'a Value {
        self.program.iter().fold(self.entry().get(document), |value, name| &value[name])
    }

    /// Takes it out of a file that others have edited since it went from `before` to `after`. What
    /// else the install added, such as a version, stays: their edits may rest on it.
    pub fn withdraw(&self, text: &str, before: &str, after: &str) -> Result<String> {
        let [now, before, after] = [text, before, after].map(|text| self.format.parse(text));
        let (now, before, after, entry) = (now?, before?, after?, self.entry());
        let was_new = entry.get(&before).is_null();
        let mut settings = if was_new {
            vec![(entry, Value::Null)]
        } else {
            let keys = [&before, &after]
                .into_iter()
                .flat_map(|document| entry.flatten(entry.get(document)))
                .map(|(key, _)| key);
            keys.filter(|key| key.get(&now) == key.get(&after))
                .map(|key| (key.clone(), key.get(&before).clone()))
                .collect()
        };
        // An engine will not start with a default that it does not have, whoever made it that.
        if *self.default.get(&now) == *self.name
            && (was_new || *self.default.get(&after) == *self.name)
        {
            settings.push((self.default.clone(), self.default.get(&before).clone()));
        }
        let text = self.format.edit(text, &settings)?;
        let emptied = self.runtimes.get(&before).is_null()
            && *self.runtimes.get(&self.format.parse(&text)?) == json!({});
        if emptied {
            self.format.edit(&text, &[(self.runtimes.clone(), Value::Null)])
        } else {
            Ok(text)
        }
    }

    /// What has become of it in `text`, if it no longer works.
    pub fn lapse(&self, text: &str, installed: &str) -> Option<&'static str> {
        let [now, installed] =
            [text, installed].map(|text| self.format.parse(text).unwrap_or_default());
        let uses_systemd = |runtime: &Value| runtime["options"]["SystemdCgroup"] == true;
        let runc = self.runtimes.join(&["runc"]).get(&now);
        if self.program_in(&now) != self.program_in(&installed) {
            Some("no longer names gpushim")
        } else {
            (!runc.is_null() && uses_systemd(runc) != uses_systemd(self.entry().get(&now)))
                .then_some("gives gpushim and runc different cgroup drivers")
        }
    }
}
