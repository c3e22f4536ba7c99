//! Looking at other processes, and passing files to the program that this process becomes.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Pid, getpgid};

use super::files::{attribute, names_in};
use crate::log::PassOver;

/// A zombie is not alive. A process that `/proc` hides from the caller is.
pub fn is_alive(pid: u32) -> bool {
    if pid == 0 || getpgid(Some(Pid::from_raw(pid.cast_signed()))) == Err(Errno::ESRCH) {
        return false;
    }
    let stat = attribute(format!("/proc/{pid}/stat")).unwrap_or_default();
    !stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
}

/// A process's command line, which is empty if it cannot be read.
pub fn arguments(pid: u32) -> Vec<OsString> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).pass_over(pid).unwrap_or_default();
    let Some(line) = line.strip_suffix(b"\0") else { return Vec::new() };
    line.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).into()).collect()
}

/// Keeps `file` open across `exec`, and returns the path by which the new program can open it.
pub fn leave_open(file: &File) -> io::Result<PathBuf> {
    // A runtime passes its lowest descriptors to the container if `--preserve-fds` says so, and closes
    // the others. This is the highest one for which the kernel need not enlarge its table.
    const LOWEST: i32 = 63;
    let descriptor = fcntl(file, FcntlArg::F_DUPFD(LOWEST))?;
    Ok(format!("/proc/self/fd/{descriptor}").into())
}

/// Like `leave_open`, for a new file in memory.
pub fn leave_in_memory(content: &[u8]) -> io::Result<PathBuf> {
    let mut file = File::from(memfd_create("gpushim", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content)?;
    leave_open(&file)
}

/// Every process that the caller can see.
pub fn all_pids() -> impl Iterator<Item = u32> {
    names_in("/proc").into_iter().filter_map(|name| name.parse().ok())
}
