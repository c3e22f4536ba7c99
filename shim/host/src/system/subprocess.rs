//! Running a helper program that may hang.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::{Command, Output};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use shared_child::SharedChild;

use crate::log::PassOver;

/// Runs `command` with `input` on its standard input, and kills it after `timeout`.
///
/// Its standard streams are files in memory. With pipes, a child that exits early would raise SIGPIPE
/// here, and a process that it leaves behind would keep its output from ever ending.
pub fn run(command: &mut Command, input: &[u8], timeout: Duration) -> Result<Output> {
    tracing::debug!("running {command:?}");
    let program = command.get_program().display().to_string();
    let (mut stdin, stdout, stderr) = (memory_file()?, memory_file()?, memory_file()?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let child =
        Arc::new(SharedChild::spawn(command).with_context(|| format!("cannot run {program}"))?);

    // `SharedChild::wait_timeout` is not used: it needs SIGCHLD, which the engine may have blocked.
    let (sender, receiver) = mpsc::channel();
    let waited_for = Arc::clone(&child);
    thread::spawn(move || sender.send(waited_for.wait()));
    let Ok(status) = receiver.recv_timeout(timeout) else {
        // A child that is stuck in a driver may never die, so this does not wait for it.
        child.kill().pass_over(format_args!("cannot kill {program}"));
        bail!("{program} did not finish in {} s", timeout.as_secs());
    };
    let status = status.with_context(|| format!("cannot wait for {program}"))?;
    Ok(Output { status, stdout: content(stdout)?, stderr: content(stderr)? })
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("gpushim", MFdFlags::MFD_CLOEXEC)?.into())
}

fn content(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
