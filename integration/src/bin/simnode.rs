//! `simnode`, which runs a command on a simulated host.

use std::ffi::OsString;
use std::process::Command;

use clap::Parser;
use gpushim_integration::isolate;
use gpushim_integration::machines::Model;

/// Runs a command on a simulated host that has gpushim installed. The host ends with the command.
#[derive(Parser)]
struct Args {
    model: Model,
    #[arg(default_value = "bash", trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

fn main() -> anyhow::Result<()> {
    let Args { model, command } = Args::parse();
    std::process::exit(isolate::run(model, Command::new(&command[0]).args(&command[1..]))?)
}
