//! Undoing an edit of a `config.json` while keeping the changes that someone has made since.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Result, Value, from_str};

use super::env::Env;

type Object<'a> = IndexMap<String, &'a RawValue>;

/// Returns `current` with the change from `original` to `edited` undone. `None` stands for a field
/// that is absent.
pub fn revert(
    current: &RawValue,
    edited: &RawValue,
    original: Option<&RawValue>,
) -> Result<Option<Box<RawValue>>> {
    let original_text = original.map_or("null", RawValue::get);
    if original_text == edited.get() {
        return Ok(Some(current.to_owned()));
    }
    let reverted = match (from_str(current.get())?, from_str(edited.get())?) {
        (now, ours) if now == ours => return Ok(original.map(ToOwned::to_owned)),
        (Value::Object(_), Value::Object(_)) => {
            let ours: Object = from_str(edited.get())?;
            let before = from_str::<Option<Object>>(original_text)?.unwrap_or_default();
            let mut fields = IndexMap::new();
            for (key, value) in from_str::<Object>(current.get())? {
                let value = match ours.get(&key) {
                    Some(ours) => revert(value, ours, before.get(&key).copied())?,
                    None => Some(value.to_owned()),
                };
                fields.extend(value.map(|value| (key, value)));
            }
            to_raw_value(&fields)?
        }
        (Value::Array(_), Value::Array(_)) => to_raw_value(&revert_list(
            items(current.get())?,
            items(edited.get())?,
            items(original_text)?,
        ))?,
        _ => current.to_owned(),
    };
    Ok(Some(reverted))
}

type Item<'a> = (Value, &'a RawValue);

fn items(list: &str) -> Result<Vec<Item<'_>>> {
    let raw = from_str::<Option<Vec<&RawValue>>>(list)?.unwrap_or_default();
    raw.into_iter().map(|raw| Ok((from_str(raw.get())?, raw))).collect()
}

fn revert_list<'a>(
    current: Vec<Item<'a>>,
    edited: Vec<Item<'a>>,
    original: Vec<Item<'a>>,
) -> Vec<&'a RawValue> {
    let added = without(&edited, &original);
    let mut kept = without(&current, &added);
    // An entry that the edit replaced is restored only if its replacement was still in the list.
    let withdrawn = without(&current, &kept);
    let vacated: HashSet<_> = withdrawn.iter().filter_map(|(item, _)| identity(item)).collect();
    let replaced = without(&original, &edited).into_iter();
    kept.extend(replaced.filter(|(item, _)| identity(item).is_some_and(|id| vacated.contains(id))));
    kept.into_iter().map(|(_, raw)| raw).collect()
}

/// Returns `list` without the last occurrence of each item of `removed`.
fn without<'a>(list: &[Item<'a>], removed: &[Item<'a>]) -> Vec<Item<'a>> {
    let mut counts: HashMap<&Value, usize> = HashMap::new();
    for (item, _) in removed {
        *counts.entry(item).or_default() += 1;
    }
    let survives = |(item, _): &&Item| match counts.get_mut(item) {
        Some(count) if *count > 0 => {
            *count -= 1;
            false
        }
        _ => true,
    };
    let mut kept: Vec<_> = list.iter().rev().filter(survives).cloned().collect();
    kept.reverse();
    kept
}

/// The key by which one list entry replaces another: a variable's name, a path, or the name that a
/// hook's program is called by.
fn identity(item: &Value) -> Option<&str> {
    match item {
        Value::String(entry) => Some(Env::split(entry).0),
        _ => item.get("destination").or(item.pointer("/args/0")).or(item.get("path"))?.as_str(),
    }
}
