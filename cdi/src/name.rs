//! Qualified device names: `vendor/class=device`.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QualifiedName {
    pub kind: String,
    pub device: String,
}

impl QualifiedName {
    pub fn vendor(&self) -> &str {
        self.kind.split('/').next().unwrap_or_default()
    }
}

impl FromStr for QualifiedName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, device) = text.split_once('=').with_context(|| {
            format!("{text:?} is not a CDI name; write it as vendor.com/class=device")
        })?;
        check_kind(kind)?;
        check_device(device)?;
        Ok(Self { kind: kind.into(), device: device.into() })
    }
}

impl fmt::Display for QualifiedName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.kind, self.device)
    }
}

pub(crate) fn check_kind(kind: &str) -> Result<()> {
    let (vendor, class) = kind
        .split_once('/')
        .with_context(|| format!("kind {kind:?} must have the form vendor.com/class"))?;
    for (what, name) in [("vendor", vendor), ("class", class)] {
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphabetic()),
            "{what} {name:?} must start with a letter"
        );
        check_characters(what, name, "_-.")?;
    }
    Ok(())
}

pub(crate) fn check_device(name: &str) -> Result<()> {
    check_characters("device name", name, "_-.:")
}

fn check_characters(what: &str, name: &str, punctuation: &str) -> Result<()> {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    ensure!(
        name.starts_with(alphanumeric)
            && name.ends_with(alphanumeric)
            && name.chars().all(|c| alphanumeric(c) || punctuation.contains(c)),
        "{what} {name:?} must be letters and digits, with any of {punctuation:?} between them"
    );
    Ok(())
}
