//! Just enough of an OCI runtime for the demo where runc is not installed.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::syscall::syscall::SyscallType;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

#[derive(Parser)]
enum Command {
    Run {
        #[arg(long)]
        bundle: PathBuf,
        id: String,
    },
}

fn main() -> Result<()> {
    let Command::Run { bundle, id } = Command::parse();
    let state = gpushim_integration::shell::scratch_dir("runtime")?;
    let builder = ContainerBuilder::new(id, SyscallType::default()).with_root_path(state)?;
    let (mut container, _console) =
        builder.as_init(bundle).with_systemd(false).with_detach(false).build()?;
    container.start()?;
    let pid = container.pid().context("the container has no process")?;
    let status = waitpid(Pid::from_raw(pid.as_raw()), None)?;
    container.delete(true)?;
    std::process::exit(if let WaitStatus::Exited(_, code) = status { code } else { 1 })
}
