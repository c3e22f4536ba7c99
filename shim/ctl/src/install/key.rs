//! The path to a value in a JSON or TOML document.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The names that lead from the top of a document to a value.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Key(Vec<String>);

/// A key and the value to give it. A null value removes the key.
pub type Setting = (Key, Value);

impl Key {
    pub fn new(names: &[&str]) -> Self {
        Self(names.iter().map(ToString::to_string).collect())
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn join(&self, names: &[&str]) -> Self {
        self.concat(&Self::new(names))
    }

    pub fn concat(&self, inner: &Self) -> Self {
        Self([self.names(), inner.names()].concat())
    }

    /// The value at this key, which is null if `document` does not have it.
    pub fn get<'a>(&self, document: &'a Value) -> &'a Value {
        self.0.iter().fold(document, |value, name| &value[name])
    }

    /// The value at this key in the last of `documents` that has one.
    pub fn last_in<'a>(&self, documents: &[&'a Value]) -> Option<&'a Value> {
        documents.iter().rev().map(|document| self.get(document)).find(|value| !value.is_null())
    }

    /// Turns `table` into one setting per value, so that an existing table keeps its other keys.
    pub fn flatten(&self, table: &Value) -> Vec<Setting> {
        match table {
            Value::Object(fields) => {
                fields.iter().flat_map(|(name, value)| self.join(&[name]).flatten(value)).collect()
            }
            value => vec![(self.clone(), value.clone())],
        }
    }
}
