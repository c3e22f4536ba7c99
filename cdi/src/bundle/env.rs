use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A process's `NAME=VALUE` entries. Where a name repeats, the last one counts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Env(pub Vec<String>);

impl Env {
    /// An entry's name and value.
    pub fn split(entry: &str) -> (&str, &str) {
        entry.split_once('=').unwrap_or((entry, ""))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Self::value_in(&self.0, name)
    }

    pub fn value_in<'a>(entries: &'a [String], name: &str) -> Option<&'a str> {
        entries.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Overwrites each name's entry where it stands, or appends one.
    pub fn set_all(&mut self, entries: &[String]) {
        let mut places: BTreeMap<&str, Option<usize>> =
            entries.iter().map(|entry| (Self::split(entry).0, None)).collect();
        for (place, entry) in self.0.iter().enumerate() {
            if let Some(found) = places.get_mut(Self::split(entry).0) {
                *found = Some(place);
            }
        }
        for entry in entries {
            let place =
                *places.entry(Self::split(entry).0).or_default().get_or_insert(self.0.len());
            match self.0.get_mut(place) {
                Some(existing) => existing.clone_from(entry),
                None => self.0.push(entry.clone()),
            }
        }
    }
}
