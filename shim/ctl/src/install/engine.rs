//! The container engines that gpushim can be installed into.

use std::fmt;
use std::path::Path;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The runtime's name in an engine, unless `--name` gives another.
pub const DEFAULT_NAME: &str = "gpushim";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Docker,
    Podman,
    Containerd,
    K3s,
    Crio,
    Enroot,
    Slurm,
}

impl Engine {
    /// Whether the engine's runtimes are listed in containerd's files.
    pub fn is_containerd(self) -> bool {
        matches!(self, Self::Containerd | Self::K3s)
    }

    /// The engine whose rules apply to `config`: k3s for a template, as RKE2 has too, and
    /// containerd for a plain file.
    pub fn owner_of(self, config: &Path) -> Self {
        match config.extension() {
            _ if !self.is_containerd() => self,
            Some(extension) if extension == "tmpl" => Self::K3s,
            _ => Self::Containerd,
        }
    }

    /// Says which of the given options this engine does not support, if any.
    pub fn unsupported_option(self, name: &str, default: bool) -> Option<&'static str> {
        match self {
            Self::Enroot | Self::Slurm if name != DEFAULT_NAME => {
                Some("--name does not apply to enroot or Slurm")
            }
            Self::K3s if default => Some("--default does not apply to k3s"),
            _ => None,
        }
    }
}

/// The engine's name on the command line.
impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
