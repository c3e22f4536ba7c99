//! Parsing a spec file's text into a valid `Spec`.

use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::spec::Spec;

const TEXT_AND_NESTED_FIELDS: &[&str] = &[
    "annotations",
    "args",
    "cdiVersion",
    "closID",
    "containerEdits",
    "containerPath",
    "deviceNodes",
    "devices",
    "env",
    "hookName",
    "hooks",
    "hostInterfaceName",
    "hostPath",
    "intelRdt",
    "kind",
    "l3CacheSchema",
    "memBwSchema",
    "mounts",
    "name",
    "netDevices",
    "options",
    "path",
    "permissions",
    "schemata",
    "type",
];

const NUMBER_AND_FLAG_FIELDS: &[&str] = &[
    "additionalGids",
    "enableCMT",
    "enableMBM",
    "enableMonitoring",
    "fileMode",
    "gid",
    "major",
    "minor",
    "timeout",
    "uid",
];

impl Spec {
    /// Reads JSON or YAML, whatever the file was called.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).context("it is not UTF-8 text")?;
        // YAML includes JSON, but its parser is over ten times slower.
        let mut value = serde_json::from_str(text).or_else(|_| parse_yaml(text))?;
        if !value.is_object() {
            bail!("it is not a CDI spec: expected the keys cdiVersion, kind and devices");
        }
        normalize(&mut value)?;
        // Tracking the path of a bad field is slow, so it is done only after a failure.
        let spec =
            Self::deserialize(&value).or_else(|_| serde_path_to_error::deserialize(&value))?;
        spec.validate()?;
        Ok(spec)
    }
}

fn parse_yaml(text: &str) -> Result<Value> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| anyhow!("{error}"))
}

/// Rewrites the loose forms that the reference library accepts, and that real specs rely on: keys in
/// any letter case, null or "" for a missing value, and a bare number for a string (`name: 0`).
fn normalize(value: &mut Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(normalize)?,
        Value::Object(fields) => {
            let mut normalized = Map::new();
            for (key, mut value) in std::mem::take(fields) {
                let mut known = TEXT_AND_NESTED_FIELDS.iter().chain(NUMBER_AND_FLAG_FIELDS);
                let field = known.find(|field| field.eq_ignore_ascii_case(&key)).copied();
                match (field, &mut value) {
                    (None, _) => {}
                    (_, Value::Null) => continue,
                    (_, Value::String(text)) if text.is_empty() => continue,
                    (Some("annotations"), Value::Object(annotations)) => {
                        annotations.values_mut().for_each(make_text);
                    }
                    (Some(field), _) if NUMBER_AND_FLAG_FIELDS.contains(&field) => {}
                    (_, value) => normalize(value)?,
                }
                if normalized.insert(field.unwrap_or(&key).to_owned(), value).is_some() {
                    bail!("the key {key:?} is given twice, in different letter case");
                }
            }
            *fields = normalized;
        }
        scalar => make_text(scalar),
    }
    Ok(())
}

fn make_text(value: &mut Value) {
    match value {
        Value::Null => *value = "".into(),
        Value::Bool(_) | Value::Number(_) => *value = value.to_string().into(),
        _ => {}
    }
}
