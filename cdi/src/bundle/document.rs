//! A JSON object that is parsed only along the paths that are edited, so that everything else,
//! known to us or not, is written back as it came.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result, bail};
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// One JSON value.
pub type Text<'a> = Cow<'a, str>;

/// Its fields, in their order. Where a key repeats, the last one counts.
#[derive(Debug, Default)]
pub struct Document<'a>(Vec<(Cow<'a, str>, Node<'a>)>);

#[derive(Debug)]
enum Node<'a> {
    Unread(Text<'a>),
    Object(Document<'a>),
    List(Vec<Text<'a>>),
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut input = serde_json::Deserializer::from_str(text);
        // Most of a bundle is the seccomp profile in there. Opened later, it would be read twice.
        let document = input.deserialize_map(Reader { eager: Some("linux") })?;
        input.end()?;
        Ok(document)
    }

    pub fn to_text(&self) -> String {
        joined(|output| self.write(output))
    }

    /// The value at `path`, or the default where that is missing or null.
    pub fn get<T: DeserializeOwned + Default>(&mut self, path: &[&str]) -> Result<T> {
        let mut read = || match self.text_at(path)? {
            Some(text) => anyhow::Ok(serde_json::from_str::<Option<T>>(&text)?.unwrap_or_default()),
            None => Ok(T::default()),
        };
        read().with_context(|| path.join("."))
    }

    /// Sets the value at `path`, making the objects that lead to it.
    pub fn set(&mut self, path: &[&str], value: &impl Serialize) -> Result<()> {
        *self.node(path).with_context(|| path.join("."))? = Node::Unread(text(value)?);
        Ok(())
    }

    /// The entries of the list at `path`, which is made if it is missing or null.
    pub fn list(&mut self, path: &[&str]) -> Result<&mut Vec<Text<'a>>> {
        self.node(path).and_then(Node::as_list).with_context(|| path.join("."))
    }

    /// Appends to the list at `path`, which is made only if there is something to append.
    pub fn extend(
        &mut self,
        path: &[&str],
        items: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<()> {
        let added = items.into_iter().map(|item| text(&item)).collect::<Result<Vec<_>>>()?;
        if !added.is_empty() {
            self.list(path)?.extend(added);
        }
        Ok(())
    }

    fn place_of(&self, key: &str) -> Option<usize> {
        self.0.iter().rposition(|(other, _)| other == key)
    }

    fn text_at(&mut self, path: &[&str]) -> Result<Option<Text<'_>>> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let Some(place) = self.place_of(key) else { return Ok(None) };
        match &mut self.0[place].1 {
            Node::Unread(text) if text == "null" => Ok(None),
            node if rest.is_empty() => Ok(Some(node.text())),
            node => node.as_object()?.text_at(rest),
        }
    }

    /// One that is missing is made null. Its namesakes go, as runtimes differ on which they read.
    fn node(&mut self, path: &[&str]) -> Result<&mut Node<'a>> {
        let (key, rest) = path.split_first().context("the path is empty")?;
        let mut copies = self.0.iter().filter(|(other, _)| other == key).count();
        self.0.retain(|(other, _)| {
            copies -= usize::from(other == key);
            other != key || copies == 0
        });
        let place = self.place_of(key).unwrap_or_else(|| {
            self.0.push(((*key).to_owned().into(), Node::NULL));
            self.0.len() - 1
        });
        let node = &mut self.0[place].1;
        if rest.is_empty() { Ok(node) } else { node.as_object()?.node(rest) }
    }

    /// serde takes a text only as a `RawValue`, which it parses once more to make.
    fn write(&self, output: &mut dyn FnMut(&str)) {
        output("{");
        for (place, (key, node)) in self.0.iter().enumerate() {
            output(if place > 0 { "," } else { "" });
            match key {
                // The parser lends only a string that has no escapes.
                Cow::Borrowed(key) => ["\"", key, "\""].into_iter().for_each(&mut *output),
                Cow::Owned(key) => output(&serde_json::to_string(key).unwrap_or_default()),
            }
            output(":");
            node.write(output);
        }
        output("}");
    }

    fn into_owned(self) -> Document<'static> {
        let owned = |(key, node): (Cow<str>, Node)| {
            (key.into_owned().into(), Node::Unread(node.text().into_owned().into()))
        };
        Document(self.0.into_iter().map(owned).collect())
    }
}

/// The pieces that `write` gives, in a string that never has to grow.
fn joined(write: impl Fn(&mut dyn FnMut(&str))) -> String {
    let mut size = 0;
    write(&mut |piece| size += piece.len());
    let mut text = String::with_capacity(size);
    write(&mut |piece| text.push_str(piece));
    text
}

pub(crate) fn text(value: &impl Serialize) -> Result<Text<'static>> {
    Ok(serde_json::to_string(value)?.into())
}

impl<'a> Node<'a> {
    const NULL: Self = Self::Unread(Cow::Borrowed("null"));

    /// Null becomes an empty one.
    fn as_object(&mut self) -> Result<&mut Document<'a>> {
        fn read(text: &str) -> serde_json::Result<Document<'_>> {
            serde_json::from_str(text).map(Option::unwrap_or_default)
        }
        if let Self::Unread(text) = self {
            *self = Self::Object(match text {
                Cow::Borrowed(text) => read(text)?,
                Cow::Owned(text) => read(text)?.into_owned(),
            });
        }
        let Self::Object(object) = self else { bail!("it is not an object") };
        Ok(object)
    }

    /// Null becomes an empty one.
    fn as_list(&mut self) -> Result<&mut Vec<Text<'a>>> {
        fn read(text: &str) -> serde_json::Result<impl Iterator<Item = &str>> {
            let items: Option<Vec<&RawValue>> = serde_json::from_str(text)?;
            Ok(items.unwrap_or_default().into_iter().map(RawValue::get))
        }
        if let Self::Unread(text) = self {
            *self = Self::List(match text {
                Cow::Borrowed(text) => read(text)?.map(Cow::Borrowed).collect(),
                Cow::Owned(text) => read(text)?.map(|item| item.to_owned().into()).collect(),
            });
        }
        let Self::List(items) = self else { bail!("it is not a list") };
        Ok(items)
    }

    fn text(&self) -> Text<'_> {
        match self {
            Self::Unread(text) => Cow::Borrowed(text),
            opened => joined(|output| opened.write(output)).into(),
        }
    }

    fn write(&self, output: &mut dyn FnMut(&str)) {
        match self {
            Self::Unread(text) => output(text),
            Self::Object(object) => object.write(output),
            Self::List(items) => {
                output("[");
                for (place, item) in items.iter().enumerate() {
                    output(if place > 0 { "," } else { "" });
                    output(item);
                }
                output("]");
            }
        }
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

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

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
        while let Some(Key(key)) = fields.next_key()? {
            let node = match self.eager == Some(&key) {
                true => fields.next_value::<Option<_>>()?.map_or(Node::NULL, Node::Object),
                false => Node::Unread(fields.next_value::<&RawValue>()?.get().into()),
            };
            document.0.push((key, node));
        }
        Ok(document)
    }
}
