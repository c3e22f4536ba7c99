//! A JSON object that is parsed only along the paths that are edited, so that everything else,
//! known to us or not, is written back as it came.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Default)]
pub struct Document<'a>(IndexMap<String, Node<'a>>);

#[derive(Clone, Debug)]
enum Node<'a> {
    /// A JSON text.
    Unread(Cow<'a, str>),
    Object(Document<'a>),
}

/// An entry of a list that is being added to.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Item<New> {
    Old(Box<RawValue>),
    New(New),
}

impl<'a> Document<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut input = serde_json::Deserializer::from_str(str::from_utf8(bytes)?);
        // Most of a bundle is the seccomp profile in there. Opened later, it would be read twice.
        let document = input.deserialize_map(Reader { eager: Some("linux") })?;
        input.end()?;
        Ok(document)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size());
        self.write(&mut bytes)?;
        Ok(bytes)
    }

    /// The value at `path`, or the default where that is missing or null.
    pub fn get<T: DeserializeOwned + Default>(&mut self, path: &[&str]) -> Result<T> {
        let mut read = || match self.find(path)? {
            Some(text) => anyhow::Ok(serde_json::from_str::<Option<T>>(&text)?.unwrap_or_default()),
            None => Ok(T::default()),
        };
        read().with_context(|| path.join("."))
    }

    /// Sets the value at `path`, making the objects that lead to it.
    pub fn set(&mut self, path: &[&str], value: &impl Serialize) -> Result<()> {
        self.insert(path, serde_json::to_string(value)?).with_context(|| path.join("."))
    }

    /// Appends to the list at `path`, which is made only if there is something to append.
    pub fn extend(
        &mut self,
        path: &[&str],
        items: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<()> {
        let mut added = items.into_iter().map(Item::New).peekable();
        if added.peek().is_none() {
            return Ok(());
        }
        let old = self.get::<Vec<_>>(path)?.into_iter().map(Item::Old);
        self.set(path, &old.chain(added).collect::<Vec<_>>())
    }

    fn find(&mut self, path: &[&str]) -> Result<Option<Cow<'_, str>>> {
        let Some((key, rest)) = path.split_first() else {
            return Ok(Some(String::from_utf8(self.to_bytes()?)?.into()));
        };
        match (self.0.get_mut(*key), rest) {
            (None, _) => Ok(None),
            (Some(Node::Unread(text)), []) => Ok(Some(Cow::Borrowed(text))),
            (Some(node), _) => node.open()?.map_or(Ok(None), |object| object.find(rest)),
        }
    }

    fn insert(&mut self, path: &[&str], text: String) -> Result<()> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let node = self.0.entry((*key).to_owned()).or_insert(Node::NULL);
        if rest.is_empty() {
            *node = Node::Unread(text.into());
        } else if let Some(object) = node.open()? {
            object.insert(rest, text)?;
        } else {
            let mut object = Self::default();
            object.insert(rest, text)?;
            *node = Node::Object(object);
        }
        Ok(())
    }

    /// serde takes a text only as a `RawValue`, which it parses once more to make.
    fn write(&self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.push(b'{');
        for (place, (key, node)) in self.0.iter().enumerate() {
            bytes.extend((place > 0).then_some(b','));
            serde_json::to_writer(&mut *bytes, key)?;
            bytes.push(b':');
            match node {
                Node::Unread(text) => bytes.extend_from_slice(text.as_bytes()),
                Node::Object(object) => object.write(bytes)?,
            }
        }
        bytes.push(b'}');
        Ok(())
    }

    /// Enough for its text, unless a key needs escapes.
    fn size(&self) -> usize {
        let size = |node: &Node| match node {
            Node::Unread(text) => text.len(),
            Node::Object(object) => object.size(),
        };
        2 + self.0.iter().map(|(key, node)| key.len() + size(node) + 4).sum::<usize>()
    }

    fn into_owned(self) -> Document<'static> {
        let owned = |(key, node)| match node {
            Node::Unread(text) => (key, Node::Unread(text.into_owned().into())),
            Node::Object(object) => (key, Node::Object(object.into_owned())),
        };
        Document(self.0.into_iter().map(owned).collect())
    }
}

impl<'a> Node<'a> {
    const NULL: Self = Self::Unread(Cow::Borrowed("null"));

    /// The object here, or `None` for null.
    fn open(&mut self) -> serde_json::Result<Option<&mut Document<'a>>> {
        let opened = match self {
            Self::Object(object) => return Ok(Some(object)),
            Self::Unread(Cow::Borrowed(text)) => serde_json::from_str(text)?,
            Self::Unread(Cow::Owned(text)) => {
                serde_json::from_str::<Option<Document>>(text)?.map(Document::into_owned)
            }
        };
        let Some(object) = opened else { return Ok(None) };
        *self = Self::Object(object);
        self.open()
    }
}

impl<'de> Deserialize<'de> for Document<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Reader { eager: None })
    }
}

/// Reads an object, and opens the one under the key `eager`.
struct Reader {
    eager: Option<&'static str>,
}

impl<'de> Visitor<'de> for Reader {
    type Value = Document<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<Fields: MapAccess<'de>>(
        self,
        mut fields: Fields,
    ) -> Result<Self::Value, Fields::Error> {
        let mut document = Document::default();
        while let Some(key) = fields.next_key::<String>()? {
            let node = match self.eager == Some(&key) {
                true => fields.next_value::<Option<_>>()?.map_or(Node::NULL, Node::Object),
                false => Node::Unread(fields.next_value::<&RawValue>()?.get().into()),
            };
            document.0.insert(key, node);
        }
        Ok(document)
    }
}
