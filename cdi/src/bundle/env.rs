use std::collections::HashMap;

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
        self.0.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Overwrites each name's entry where it stands, or appends one.
    pub fn set_all(&mut self, entries: &[String]) {
        let name = |entry: &str| Self::split(entry).0.to_owned();
        let mut places: HashMap<String, usize> =
            self.0.iter().enumerate().map(|(place, entry)| (name(entry), place)).collect();
        for entry in entries {
            let place = *places.entry(name(entry)).or_insert(self.0.len());
            match self.0.get_mut(place) {
                Some(existing) => existing.clone_from(entry),
                None => self.0.push(entry.clone()),
            }
        }
    }
}
