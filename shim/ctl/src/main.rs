//! `gpushimctl`, the operator's tool.

mod caller;
mod discover;
mod doctor;
mod explain;
mod generate;
mod inspect;
mod install;
mod labels;
mod list;
mod output;
mod topo;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use gpushim::command::one_line;
use gpushim::node::nvidia::cache;
use gpushim_config::Config;

/// See what this node has, and what gpushim would give a container.
#[derive(Parser)]
#[command(name = "gpushimctl", version, after_help = EXAMPLES)]
enum Command {
    /// Show the GPUs, RDMA devices, interfaces and CDI devices of this node.
    List(Format),
    /// Draw the node, and the distances between its devices.
    Topo(Format),
    /// Say what a container would get and why, leaving its bundle as it is.
    Explain(explain::Args),
    /// Show what running containers got, their traffic, and what keeps NVLink from joining them.
    Inspect(inspect::Args),
    /// Find what would stop or slow a container, and say how to mend it.
    Doctor(doctor::Args),
    /// Ask the driver again, and show the result. Containers do this themselves when it is due.
    Discover(Format),
    /// Write the GPUs and RDMA devices as CDI specs, for engines that read those themselves.
    Generate(generate::Args),
    /// Add gpushim to an engine's configuration.
    Install(install::Args),
    /// Put back what install changed.
    Uninstall(install::Common),
    /// Print the node's Kubernetes labels.
    Labels(labels::Args),
    /// Print a shell's completions.
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder.
    #[command(hide = true)]
    Man { dir: PathBuf },
    #[command(name = inspect::PROBE_COMMAND, hide = true)]
    Probe { cgroup: PathBuf, nodes: Vec<PathBuf> },
    /// Runs in a process of its own, so that a crash or a hang in NVML cannot take the caller along.
    #[command(name = cache::QUERY_COMMAND, hide = true)]
    Query { driver_root: PathBuf },
}

#[derive(clap::Args)]
struct Format {
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  sudo gpushimctl install
  gpushimctl topo
  gpushimctl explain --gpus 0 --peers nvlink --rdma nearest
  sudo gpushimctl inspect CONTAINER --watch";

fn run(command: Command) -> Result<()> {
    match command {
        Command::List(args) => list::run(args.json, &Config::load()?),
        Command::Topo(args) => topo::run(args.json, &Config::load()?),
        Command::Inspect(args) => inspect::run(&args, &Config::load()?),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "gpushimctl", &mut script);
            output::text(&String::from_utf8(script)?)
        }
        Command::Man { dir } => Ok(clap_mangen::generate_to(Command::command(), dir)?),
        Command::Probe { cgroup, nodes } => inspect::probe(&cgroup, &nodes),
        Command::Explain(args) => explain::run(&args, &Config::load()?),
        Command::Discover(args) => {
            let config = Config::load()?;
            cache::refresh(&config)?;
            list::run(args.json, &config)
        }
        Command::Generate(args) => generate::run(&args, &Config::load()?),
        Command::Install(args) => install::install(&args),
        Command::Uninstall(args) => install::uninstall(&args),
        Command::Labels(args) => labels::run(&args, &Config::load()?),
        Command::Query { driver_root } => output::json(&discover::run(&driver_root)?),
    }
}

fn main() -> ExitCode {
    let reader_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match run(Command::parse()) {
        Err(error) if !error.downcast_ref().is_some_and(reader_left) => {
            eprintln!("gpushimctl: {}", one_line(&format!("{error:#}")));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
