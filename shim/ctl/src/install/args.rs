//! The command lines of `install` and `uninstall`.

use std::path::PathBuf;

use super::engine::{DEFAULT_NAME, Engine};

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub common: Common,
    /// Make gpushim the engine's default runtime.
    #[arg(long)]
    pub default: bool,
    /// The runtime's name in the engine. Use "nvidia" to replace the NVIDIA Container Toolkit.
    #[arg(long, default_value = DEFAULT_NAME)]
    pub name: String,
}

#[derive(clap::Args)]
pub struct Common {
    /// The engine to change. Without one, every engine that is found is changed.
    pub engine: Option<Engine>,
    /// The engine's configuration file (for enroot, its directory), if it is not at the usual path.
    #[arg(long, value_name = "PATH", requires = "engine")]
    pub config: Option<PathBuf>,
    /// Show the changes as a diff without making them.
    #[arg(long)]
    pub dry_run: bool,
    /// Print JSON.
    #[arg(long)]
    pub json: bool,
}

const EXAMPLES: &str =
    "Run as root, this installs for the whole system. Otherwise it installs for the current user.

Examples:
  sudo gpushimctl install
  sudo gpushimctl install docker --default
  sudo gpushimctl install containerd --name nvidia --dry-run";
