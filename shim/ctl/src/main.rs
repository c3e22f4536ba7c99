//! `gpushimctl`, the operator's tool.

mod discover;
mod explain;
mod generate;
mod install;
mod labels;
mod list;
mod output;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use gpushim::command::one_line;
use gpushim::node::nvidia::cache;
use gpushim_config::Config;

/// See what this node has, and what gpushim would give a container.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Show the GPUs, RDMA devices, interfaces and CDI devices of this node.
    List(list::Args),
    /// Say what a container would get and why, changing nothing.
    Explain(explain::Args),
    /// Ask the driver again, and show the result. Containers do this themselves when it is due.
    Discover(list::Args),
    /// Write the GPUs and RDMA devices as CDI specs, for engines that read those themselves.
    Generate(generate::Args),
    /// Add gpushim to an engine's configuration.
    Install(install::Args),
    /// Put back what install changed.
    Uninstall(install::Common),
    /// Print the node's Kubernetes labels.
    Labels(labels::Args),
    /// Runs in a process of its own, so that a crash or a hang in NVML cannot take the caller along.
    #[command(name = cache::QUERY_COMMAND, hide = true)]
    Query { driver_root: PathBuf },
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::List(args) => list::run(&args, &Config::load()?),
        Command::Explain(args) => explain::run(&args, &Config::load()?),
        Command::Discover(args) => {
            let config = Config::load()?;
            cache::refresh(&config)?;
            list::run(&args, &config)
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
