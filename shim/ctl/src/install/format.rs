//! Parsing JSON and TOML, and setting keys without disturbing comments, order or layout.

use anyhow::{Context, Result, anyhow, bail, ensure};
use jsonc_parser::cst::{CstInputValue, CstObject, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::engine::Engine;
use super::key::Setting;

const BYTE_ORDER_MARK: &str = "\u{feff}";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Json,
    Toml,
}

impl Format {
    pub fn of(engine: Engine) -> Self {
        if engine == Engine::Docker { Self::Json } else { Self::Toml }
    }

    /// Parses `text`. A blank file is an empty object.
    pub fn parse(self, text: &str) -> Result<Value> {
        let text = text.trim_start_matches(BYTE_ORDER_MARK);
        if text.trim().is_empty() {
            return Ok(json!({}));
        }
        let document: Value = match self {
            Self::Json => serde_json::from_str(text).context("it is not valid JSON")?,
            Self::Toml => toml_edit::de::from_str(text).map_err(|error| {
                let before_error = error.span().and_then(|span| text.get(..span.start));
                let line = before_error.unwrap_or_default().matches('\n').count() + 1;
                anyhow!("it is not valid TOML: line {line}: {}", error.message())
            })?,
        };
        ensure!(document.is_object(), "its top level is not an object");
        Ok(document)
    }

    /// Applies `settings` to `text`. A key that already has its value is not rewritten.
    pub fn edit(self, text: &str, settings: &[Setting]) -> Result<String> {
        let document = self.parse(text)?;
        let needed: Vec<_> =
            settings.iter().filter(|(key, value)| key.get(&document) != value).collect();
        if needed.is_empty() {
            return Ok(text.into());
        }
        let (mark, body) = match text.strip_prefix(BYTE_ORDER_MARK) {
            Some(body) => (BYTE_ORDER_MARK, body),
            None => ("", text),
        };
        let edited = match self {
            Self::Json => edit_json(body, &needed)?,
            Self::Toml => edit_toml(body, &needed)?,
        };
        // JSON lets a key appear twice. The edit changes the first, and a reader takes the last.
        let result = self.parse(&edited)?;
        if let Some((key, _)) = needed.iter().find(|(key, value)| key.get(&result) != value) {
            bail!("it has a key of {} twice; merge the two", key.names().join("."));
        }
        Ok(format!("{mark}{edited}"))
    }
}

fn edit_json(text: &str, settings: &[&Setting]) -> Result<String> {
    let text = if text.trim().is_empty() { "{\n}\n" } else { text };
    let root = CstRootNode::parse(text, &Default::default())?;
    for (key, value) in settings {
        set_json(&root.object_value_or_set(), key.names(), value)?;
    }
    Ok(root.to_string())
}

fn edit_toml(text: &str, settings: &[&Setting]) -> Result<String> {
    let mut root: DocumentMut = text.parse()?;
    for (key, value) in settings {
        set_toml(root.as_table_mut(), key.names(), value)?;
    }
    // toml_edit ends lines with LF, so a file that used CRLF is converted back.
    let edited = root.to_string().replace("\r\n", "\n");
    Ok(if text.contains("\r\n") { edited.replace('\n', "\r\n") } else { edited })
}

fn set_json(object: &CstObject, key: &[String], value: &Value) -> Result<()> {
    let (name, rest) = key.split_first().context("the key is empty")?;
    if !rest.is_empty() {
        if let Some(property) = object.get(name)
            && property.value().is_some_and(|value| value.as_null_keyword().is_some())
        {
            property.set_value(CstInputValue::Object(Vec::new()));
        }
        let inner = object.object_value_or_create(name);
        return set_json(&inner.with_context(|| format!("{name} is not an object"))?, rest, value);
    }
    match (object.get(name), value) {
        (Some(property), Value::Null) => property.remove(),
        (Some(property), _) => property.set_value(json_input(value)),
        (None, Value::Null) => {}
        (None, _) => {
            object.append(name, json_input(value));
        }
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
            // The decor is the whitespace and the comment around the value.
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        None => {
            table.insert(name, Item::Value(new));
        }
    }
    Ok(())
}
