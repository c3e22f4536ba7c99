//! Running a helper program that may hang.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const PIPE_BYTES: usize = 64 << 10;

/// Where this program is installed, also when an upgrade has just replaced it there.
pub fn own_path() -> std::io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map(PathBuf::from)
        .unwrap_or(path))
}

/// Runs `command` with `input`, and kills it after `patience`.
pub fn run(command: &mut Command, input: &[u8], patience: Duration) -> Result<Output> {
    let program = command.get_program().display().to_string();
    ensure!(input.len() <= PIPE_BYTES, "the input for {program} is over the limit of 64 KiB");
    // Filled before the child exists, so that one which exits unread cannot raise SIGPIPE here.
    let (stdin, mut writer) = std::io::pipe()?;
    writer.write_all(input)?;
    drop(writer);
    let child = (command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn())
        .with_context(|| format!("cannot run {program}"))?;
    let pid = Pid::from_raw(child.id().try_into()?);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = receiver.recv_timeout(patience) else {
        let _ = kill(pid, Signal::SIGKILL);
        bail!("{program} did not finish in {} s", patience.as_secs());
    };
    output.with_context(|| format!("cannot wait for {program}"))
}
