//! A process's environment, as a bundle lists it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// `NAME=VALUE` entries. Where a name repeats, the last entry counts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Env(pub Vec<String>);

impl Env {
    /// Splits an entry into its name and value.
    pub fn split(entry: &str) -> (&str, &str) {
        entry.split_once('=').unwrap_or((entry, ""))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Self::value_in(&self.0, name)
    }

    pub fn value_in<'a>(entries: &'a [String], name: &str) -> Option<&'a str> {
        entries.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Sets each of `entries`, overwriting the last entry of the same name or else appending it.
    pub fn set_all(&mut self, entries: &[String]) {
        let names = self.0.iter().map(|entry| Self::split(entry).0.to_owned());
        let mut indices: HashMap<String, usize> = names.zip(0..).collect();
        for entry in entries {
            let index = *indices.entry(Self::split(entry).0.into()).or_insert(self.0.len());
            match self.0.get_mut(index) {
                Some(existing) => existing.clone_from(entry),
                None => self.0.push(entry.clone()),
            }
        }
    }
}
