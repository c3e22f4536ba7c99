//! Finding a request in a `config.json` that `View::parse` refuses.
//!
//! runc accepts files that serde does not: with text after the object, repeated keys, or escapes
//! that are not valid Unicode. Such a file must pass if it asks for nothing, and not otherwise.

use std::fmt;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::entries::entries;
use super::view::View;

/// Reads only the annotations and the environment. Returns `None` if the file does not start with a
/// JSON object.
pub fn salvage(bytes: &[u8]) -> Option<View> {
    let text = String::from_utf8_lossy(bytes);
    let top = Fields::deserialize(&mut serde_json::Deserializer::from_str(&text)).ok()?;
    let mut view = View::default();
    for Fields(annotations) in top.every("annotations") {
        for (LossyString(key), value) in annotations {
            view.annotations.insert(key, string(value).unwrap_or_default());
        }
    }
    for process in top.every::<Fields>("process") {
        let entries = process.every::<Vec<&RawValue>>("env").flatten();
        view.process.env.0.extend(entries.filter_map(string));
    }
    Some(view)
}

fn string(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok().map(|LossyString(text)| text)
}

/// An object's fields, including repeated ones, with their values unparsed.
struct Fields<'a>(Vec<(LossyString, &'a RawValue)>);

impl<'a> Fields<'a> {
    /// The values under `key` that have the type `T`.
    fn every<T: Deserialize<'a>>(&self, key: &str) -> impl Iterator<Item = T> {
        let values = self.0.iter().filter(move |(LossyString(other), _)| other == key);
        values.filter_map(|(_, value)| serde_json::from_str(value.get()).ok())
    }
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        entries(input).map(Self)
    }
}

/// A string in which anything that is not valid Unicode is replaced.
struct LossyString(String);

impl<'de> Deserialize<'de> for LossyString {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_bytes(LossyStringVisitor)
    }
}

struct LossyStringVisitor;

impl Visitor<'_> for LossyStringVisitor {
    type Value = LossyString;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<LossyString, E> {
        Ok(LossyString(String::from_utf8_lossy(bytes).into()))
    }
}
