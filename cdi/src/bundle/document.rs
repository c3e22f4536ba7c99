//! A JSON object that is parsed only along the paths that are edited, so that everything else,
//! known to us or not, is written back as it came.

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::{RawValue, to_raw_value};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Document(IndexMap<String, Node>);

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum Node {
    Unread(Box<RawValue>),
    Object(Document),
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Box::deserialize(input).map(Self::Unread)
    }
}

impl Node {
    /// The object here, or `None` for null.
    fn open(&mut self) -> serde_json::Result<Option<&mut Document>> {
        if let Self::Unread(raw) = self
            && let Some(object) = serde_json::from_str(raw.get())?
        {
            *self = Self::Object(object);
        }
        Ok(match self {
            Self::Object(object) => Some(object),
            Self::Unread(_) => None,
        })
    }
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Ok(serde_json::from_slice(bytes)?)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(self)?)
    }

    /// The value at `path`, or the default where that is missing or null.
    pub fn get<T: DeserializeOwned + Default>(&mut self, path: &[&str]) -> Result<T> {
        Ok(self.find(path).with_context(|| path.join("."))?.unwrap_or_default())
    }

    /// Sets the value at `path`, making the objects that lead to it.
    pub fn set(&mut self, path: &[&str], value: &impl Serialize) -> Result<()> {
        self.insert(path, to_raw_value(value)?).with_context(|| path.join("."))
    }

    /// Appends to the list at `path`, which is made only if there is something to append.
    pub fn extend(
        &mut self,
        path: &[&str],
        items: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<()> {
        let items = items.into_iter().map(|item| to_raw_value(&item));
        let added = items.collect::<serde_json::Result<Vec<_>>>()?;
        if added.is_empty() {
            return Ok(());
        }
        let mut list: Vec<Box<RawValue>> = self.get(path)?;
        list.extend(added);
        self.set(path, &list)
    }

    fn find<T: DeserializeOwned>(&mut self, path: &[&str]) -> serde_json::Result<Option<T>> {
        let Some((key, rest)) = path.split_first() else {
            return serde_json::from_slice(&serde_json::to_vec(self)?);
        };
        match self.0.get_mut(*key) {
            None => Ok(None),
            Some(Node::Unread(raw)) if rest.is_empty() => serde_json::from_str(raw.get()),
            Some(node) => node.open()?.map_or(Ok(None), |object| object.find(rest)),
        }
    }

    fn insert(&mut self, path: &[&str], value: Box<RawValue>) -> Result<()> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let node = self.0.entry((*key).to_owned()).or_insert(Node::Unread(Box::default()));
        if rest.is_empty() {
            *node = Node::Unread(value);
        } else if let Some(object) = node.open()? {
            object.insert(rest, value)?;
        } else {
            let mut object = Self::default();
            object.insert(rest, value)?;
            *node = Node::Object(object);
        }
        Ok(())
    }
}
