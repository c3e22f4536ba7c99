//! The ways to name GPUs.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

use crate::PciAddress;
use crate::words::{Choice, choose, suggestion};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gpus {
    None,
    All,
    List(Vec<GpuSelector>),
}

impl FromStr for Gpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match choose(&text.to_lowercase(), &[("all", Self::All), ("none", Self::None)])? {
            Choice::Keyword(value) => Ok(value),
            Choice::List(words) => {
                words.into_iter().map(str::parse).collect::<Result<_>>().map(Self::List)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuSelector {
    /// An inclusive range; one index is a range of one.
    Indices(usize, usize),
    /// The start of a UUID, in lower case and without `GPU-`.
    UuidPrefix(String),
    Pci(PciAddress),
}

impl FromStr for GpuSelector {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let word = &word.to_lowercase();
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        if is_number(first) && is_number(last) {
            let (Ok(first), Ok(last)) = (first.parse(), last.parse()) else {
                bail!("{word} is too large for an index; start a UUID with \"GPU-\"");
            };
            ensure!(first <= last, "the range {word} runs backwards; write {last}-{first}");
            return Ok(Self::Indices(first, last));
        }
        if let Some(address) = PciAddress::parse(word) {
            return Ok(Self::Pci(address));
        }
        let names_mig = word.starts_with("mig-")
            || word.split_once(':').is_some_and(|(gpu, mig)| is_number(gpu) && is_number(mig));
        ensure!(!names_mig, "{word:?} is a MIG device, and this version gives whole GPUs only");

        let uuid = word.strip_prefix("gpu-").unwrap_or(word);
        ensure!(
            uuid.starts_with(|c: char| c.is_ascii_hexdigit())
                && uuid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')
                // A bare "1-" or "0-1-2" is a slip in a range, and must not pick a GPU by luck.
                && (uuid != word || !word.contains('-') || first.len() == 8),
            "{word:?} names no GPU; {}use \"all\", \"none\", or indices, ranges, UUIDs and PCI \
             addresses from `gpushimctl list`",
            suggestion(word, ["all", "none"])
        );
        Ok(Self::UuidPrefix(uuid.to_owned()))
    }
}

impl fmt::Display for GpuSelector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Indices(first, last) if first == last => write!(f, "{first}"),
            Self::Indices(first, last) => write!(f, "{first}-{last}"),
            Self::UuidPrefix(prefix) => write!(f, "GPU-{prefix}"),
            Self::Pci(address) => address.fmt(f),
        }
    }
}
