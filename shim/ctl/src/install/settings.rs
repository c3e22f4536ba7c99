//! Setting keys in a JSON or TOML file, and keeping its comments, order and layout.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table, TableLike};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Json,
    Toml,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Key(Vec<String>);

/// Null removes the key.
pub type Setting = (Key, Value);

impl Key {
    pub fn new(names: &[&str]) -> Self {
        Self(names.iter().map(ToString::to_string).collect())
    }

    pub fn join(&self, names: &[&str]) -> Self {
        Self([self.0.clone(), Self::new(names).0].concat())
    }

    pub fn get<'a>(&self, document: &'a Value) -> &'a Value {
        self.0.iter().fold(document, |value, name| &value[name])
    }

    /// Its value where each document overrides those before it.
    pub fn last_in<'a>(&self, documents: &'a [Value]) -> Option<&'a Value> {
        documents.iter().rev().map(|document| self.get(document)).find(|value| !value.is_null())
    }

    /// One setting for each value in `table`, so that a table that is there keeps its other keys.
    pub fn flatten(&self, table: &Value) -> Vec<Setting> {
        match table {
            Value::Object(fields) => {
                fields.iter().flat_map(|(name, value)| self.join(&[name]).flatten(value)).collect()
            }
            value => vec![(self.clone(), value.clone())],
        }
    }
}

impl Format {
    pub fn parse(self, text: &str) -> Result<Value> {
        let text = text.trim_start_matches('\u{feff}');
        let document = match self {
            _ if text.trim().is_empty() => json!({}),
            Self::Json => serde_json::from_str(text).context("it is not valid JSON")?,
            Self::Toml => toml_edit::de::from_str(text).map_err(|error| {
                let line = error
                    .span()
                    .and_then(|span| text.get(..span.start))
                    .unwrap_or_default()
                    .matches('\n')
                    .count()
                    + 1;
                anyhow!("it is not valid TOML: line {line}: {}", error.message())
            })?,
        };
        ensure!(document.is_object(), "it holds no object");
        Ok(document)
    }

    pub fn read(self, path: &Path) -> Result<Value> {
        let read = || self.parse(&fs::read_to_string(path)?);
        read().with_context(|| path.display().to_string())
    }

    pub fn edit(self, text: &str, settings: &[Setting]) -> Result<String> {
        let document = self.parse(text)?;
        let (mark, body) = text.split_at(if text.starts_with('\u{feff}') { 3 } else { 0 });
        let mut settings =
            settings.iter().filter(|(key, value)| key.get(&document) != value).peekable();
        if settings.peek().is_none() {
            return Ok(text.into());
        }
        let edited = match self {
            Self::Json => {
                let root = CstRootNode::parse(
                    if body.trim().is_empty() { "{\n}\n" } else { body },
                    &Default::default(),
                )?;
                settings.try_for_each(|(key, value)| {
                    set_json(&root.object_value_or_set(), &key.0, value)
                })?;
                root.to_string()
            }
            Self::Toml => {
                let mut root: DocumentMut = body.parse()?;
                settings
                    .try_for_each(|(key, value)| set_toml(root.as_table_mut(), &key.0, value))?;
                // toml_edit writes its own line ends.
                let text = root.to_string().replace("\r\n", "\n");
                if body.contains("\r\n") { text.replace('\n', "\r\n") } else { text }
            }
        };
        Ok(format!("{mark}{edited}"))
    }
}

fn set_json(object: &CstObject, key: &[String], value: &Value) -> Result<()> {
    let (name, rest) = key.split_first().context("the key is empty")?;
    match (object.get(name), value) {
        _ if !rest.is_empty() => {
            let inner = object
                .object_value_or_create(name)
                .with_context(|| format!("{name} is not an object"))?;
            return set_json(&inner, rest, value);
        }
        (found, Value::Null) => found.into_iter().for_each(|found| found.remove()),
        (Some(found), _) => found.set_value(json_input(value)),
        (None, _) => drop(object.append(name, json_input(value))),
    }
    Ok(())
}

fn json_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(json_input).collect()),
        Value::Object(fields) => CstInputValue::Object(
            fields.iter().map(|(name, value)| (name.clone(), json_input(value))).collect(),
        ),
    }
}

fn set_toml(table: &mut dyn TableLike, key: &[String], value: &Value) -> Result<()> {
    let (name, rest) = key.split_first().context("the key is empty")?;
    if !rest.is_empty() {
        if !table.contains_key(name) {
            let mut inner = Table::new();
            inner.set_implicit(true);
            table.insert(name, Item::Table(inner));
        }
        let inner = table.get_mut(name).and_then(Item::as_table_like_mut);
        return set_toml(inner.with_context(|| format!("{name} is not a table"))?, rest, value);
    }
    if value.is_null() {
        table.remove(name);
        return Ok(());
    }
    let mut new = value.serialize(toml_edit::ser::ValueSerializer::new())?;
    match table.get_mut(name).and_then(Item::as_value_mut) {
        Some(old) => {
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        None => drop(table.insert(name, Item::Value(new))),
    }
    Ok(())
}
