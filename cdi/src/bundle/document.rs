//! A JSON object that is parsed only along the paths that are edited. Everything else, including
//! fields from a newer engine, is written back exactly as it was read.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use super::entries::entries;

/// An object's fields in their original order. Where a key repeats, the last one counts.
#[derive(Debug, Default)]
pub struct Document(Vec<(String, Value)>);

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Value {
    Unparsed(Box<RawValue>),
    Object(Document),
    List(Vec<Box<RawValue>>),
}

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(serde_json::from_str(text)?)
    }

    /// The value at `path`, or the default where that is missing or null.
    pub fn get<T: DeserializeOwned + Default>(&mut self, path: &[&str]) -> Result<T> {
        let found = self.find(path).and_then(|value| value.map_or(Ok(None), Value::parse));
        Ok(found.with_context(|| path.join("."))?.unwrap_or_default())
    }

    /// Sets the value at `path`, creating the objects that lead to it.
    pub fn set(&mut self, path: &[&str], value: &impl Serialize) -> Result<()> {
        let field = self.find_or_insert(path).with_context(|| path.join("."))?;
        *field = Value::Unparsed(to_raw_value(value)?);
        Ok(())
    }

    /// The entries of the list at `path`, which is created if it is missing or null.
    pub fn list(&mut self, path: &[&str]) -> Result<&mut Vec<Box<RawValue>>> {
        self.find_or_insert(path).and_then(Value::as_list).with_context(|| path.join("."))
    }

    /// Appends to the list at `path`, which is created only if there is something to append.
    pub fn extend(
        &mut self,
        path: &[&str],
        items: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<()> {
        for item in items {
            self.list(path)?.push(to_raw_value(&item)?);
        }
        Ok(())
    }

    fn find(&mut self, path: &[&str]) -> Result<Option<&Value>> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let Some((_, value)) = self.0.iter_mut().rfind(|(other, _)| other == key) else {
            return Ok(None);
        };
        if matches!(&*value, Value::Unparsed(raw) if raw.get() == "null") {
            return Ok(None);
        }
        if rest.is_empty() { Ok(Some(value)) } else { value.as_object()?.find(rest) }
    }

    /// A missing field is inserted as null. Earlier fields with the same key are removed, because
    /// runtimes differ on which of them they read.
    fn find_or_insert(&mut self, path: &[&str]) -> Result<&mut Value> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let index = match self.0.iter().rposition(|(other, _)| other == key) {
            Some(last) => last - self.0.extract_if(..last, |(other, _)| other == key).count(),
            None => {
                self.0.push(((*key).into(), Value::Unparsed(RawValue::NULL.to_owned())));
                self.0.len() - 1
            }
        };
        let value = &mut self.0[index].1;
        if rest.is_empty() { Ok(value) } else { value.as_object()?.find_or_insert(rest) }
    }
}

impl Value {
    fn parse<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(match self {
            Self::Unparsed(raw) => serde_json::from_str(raw.get())?,
            parsed => serde_json::from_str(&serde_json::to_string(parsed)?)?,
        })
    }

    /// Null becomes an empty object.
    fn as_object(&mut self) -> Result<&mut Document> {
        if let Self::Unparsed(_) = self {
            *self = Self::Object(self.parse()?.unwrap_or_default());
        }
        let Self::Object(object) = self else { bail!("it is not an object") };
        Ok(object)
    }

    /// Null becomes an empty list.
    fn as_list(&mut self) -> Result<&mut Vec<Box<RawValue>>> {
        if let Self::Unparsed(_) = self {
            *self = Self::List(self.parse()?.unwrap_or_default());
        }
        let Self::List(items) = self else { bail!("it is not a list") };
        Ok(items)
    }
}

impl Serialize for Document {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let fields = entries(input)?.into_iter().map(|(key, raw)| (key, Value::Unparsed(raw)));
        Ok(Self(fields.collect()))
    }
}
