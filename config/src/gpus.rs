//! The ways to name GPUs.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};

use crate::pci::PciAddress;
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
    /// `GPU:MIG`, both as indices.
    Mig(usize, usize),
    /// The start of a MIG device's UUID, in lower case and without `MIG-`.
    MigUuidPrefix(String),
    /// `MIG-GPU-uuid/gi/ci`, as drivers before 470 named a MIG device.
    MigInstance {
        gpu_uuid: String,
        gpu_instance: u32,
        compute_instance: u32,
    },
}

impl GpuSelector {
    fn parse_mig_name(name: &str) -> Option<Self> {
        match name.split('/').collect::<Vec<_>>()[..] {
            [uuid] if is_uuid_prefix(uuid) => Some(Self::MigUuidPrefix(uuid.into())),
            [gpu, gpu_instance, compute_instance] => Some(Self::MigInstance {
                gpu_uuid: gpu.strip_prefix("gpu-").filter(|uuid| is_uuid_prefix(uuid))?.into(),
                gpu_instance: gpu_instance.parse().ok()?,
                compute_instance: compute_instance.parse().ok()?,
            }),
            _ => None,
        }
    }
}

fn is_uuid_prefix(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_hexdigit())
        && text.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')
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
        if let Some((gpu, mig)) = word.split_once(':')
            && let (Ok(gpu), Ok(mig)) = (gpu.parse(), mig.parse())
        {
            return Ok(Self::Mig(gpu, mig));
        }
        if let Some(mig) = word.strip_prefix("mig-").and_then(Self::parse_mig_name) {
            return Ok(mig);
        }
        // AMD's tools print a UUID as a number, without its leading zeroes.
        if let Some(Ok(id)) = word.strip_prefix("0x").map(|hex| u64::from_str_radix(hex, 16)) {
            return Ok(Self::UuidPrefix(format!("{id:016x}")));
        }

        let uuid = word.strip_prefix("gpu-").unwrap_or(word);
        // "1-" and "0-1-2" are mistyped ranges, and must not match the start of a UUID by chance.
        let is_mistyped_range = uuid == word && word.contains('-') && first.len() != 8;
        ensure!(
            is_uuid_prefix(uuid) && !is_mistyped_range,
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
            Self::Mig(gpu, mig) => write!(f, "{gpu}:{mig}"),
            Self::MigUuidPrefix(prefix) => write!(f, "MIG-{prefix}"),
            Self::MigInstance { gpu_uuid, gpu_instance, compute_instance } => {
                write!(f, "MIG-GPU-{gpu_uuid}/{gpu_instance}/{compute_instance}")
            }
        }
    }
}
