//! Keeping a shared bundle's `config.json` as one start wrote it, until its runtime has read it.
//!
//! Starts take turns to read and edit the file. Each then leaves a claim on it, which its runtime
//! inherits, and nobody replaces the file while a claim's owner may still need it.
//!
//! The turn and the claims are read locks on single bytes of the file. So they need no write access,
//! leave nothing on disk, end with their process, and are seen by other users and other hosts.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Result, ensure};
use gpushim_core::wire::hash::stable_number;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK, O_NONBLOCK};

use crate::log::PassOver;
use crate::system::files::attribute;
use crate::system::process::{is_alive, leave_open};

/// The byte whose lock is the turn.
const TURN: i64 = 0;
/// A claim's byte has the owner's PID in its low bits, and above them a hash of where that PID is valid.
const PID_BITS: u32 = 22;
const ADVICE: &str = "try again, or give each container a bundle of its own";

/// The default locks nothing. It serves a bundle that only one container uses.
#[derive(Default)]
pub struct BundleLock {
    file: Option<File>,
    rule: Option<ClaimRule>,
}

/// When the claim of a live process stops counting, and how long to wait for that.
#[derive(Clone, Copy)]
pub struct ClaimRule {
    pub has_created_its_container: fn(pid: u32) -> bool,
    pub timeout: Duration,
}

impl BundleLock {
    /// Waits for the turn. `timeout` bounds the wait for any one other start. The default lock is
    /// returned for a file that cannot be opened, or whose filesystem has no locks.
    pub fn take(config: &Path, timeout: Duration, rule: Option<ClaimRule>) -> Result<Self> {
        loop {
            let Some(file) = open(config).pass_over(config.display()) else {
                return Ok(Self::default());
            };
            let began = Instant::now();
            loop {
                let Some(has_turn) = try_turn(&file).pass_over("cannot lock the bundle") else {
                    return Ok(Self::default());
                };
                if is_replaced(&file, config) {
                    break;
                }
                if has_turn {
                    return Ok(Self { file: Some(file), rule });
                }
                ensure!(
                    began.elapsed() < timeout,
                    "another process has locked {} for {} s; {ADVICE}",
                    config.display(),
                    timeout.as_secs()
                );
                pause(began);
            }
        }
    }

    /// Waits until no other start needs the file's present content.
    pub(crate) fn wait_for_claims(&self) -> Result<()> {
        let (Some(file), Some(rule)) = (&self.file, self.rule) else { return Ok(()) };
        let (began, here) = (Instant::now(), pid_space());
        loop {
            let pending = locked_bytes(file, TURN + 1, i64::MAX)?.into_iter().find(|byte| {
                let pid = (byte % (1 << PID_BITS)) as u32;
                byte >> PID_BITS != here
                    || (is_alive(pid) && !(rule.has_created_its_container)(pid))
            });
            let Some(byte) = pending else { return Ok(()) };
            ensure!(
                began.elapsed() < rule.timeout,
                "process {}{} is using this bundle with another request; {ADVICE}",
                byte % (1 << PID_BITS),
                if byte >> PID_BITS == here { "" } else { " of another host or PID namespace" }
            );
            pause(began);
        }
    }

    /// Takes the turn on the file that is about to replace `config.json`.
    pub(crate) fn successor(&self, new: &Path) -> io::Result<Self> {
        if self.file.is_none() {
            return Ok(Self::default());
        }
        let file = open(new)?;
        set(&file, F_RDLCK, TURN)?;
        Ok(Self { file: Some(file), rule: self.rule })
    }

    /// Ends the turn, and leaves a claim for the runtime that this process is about to become.
    pub fn leave_claim(self) -> io::Result<()> {
        let Some(file) = self.file else { return Ok(()) };
        set(&file, F_RDLCK, (pid_space() << PID_BITS) + i64::from(process::id()))?;
        set(&file, F_UNLCK, TURN)?;
        leave_open(&file).map(drop)
    }
}

fn open(config: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(O_NONBLOCK).open(config)
}

fn is_replaced(file: &File, config: &Path) -> bool {
    let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
    file.metadata().ok().map(identity) != config.metadata().ok().map(identity)
}

/// Read locks do not exclude each other. So each start sets its own, and withdraws if it then sees another.
fn try_turn(file: &File) -> nix::Result<bool> {
    match set(file, F_RDLCK, TURN) {
        Err(Errno::EAGAIN) => return Ok(false),
        outcome => outcome?,
    }
    let is_alone = locked_bytes(file, TURN, TURN + 1)?.is_empty();
    if !is_alone {
        set(file, F_UNLCK, TURN)?;
    }
    Ok(is_alone)
}

/// Sleeps for 1 to 3 ms. The time varies, so that two starts do not keep withdrawing together.
fn pause(began: Instant) {
    let noise = u64::from(began.elapsed().subsec_nanos() ^ process::id());
    thread::sleep(Duration::from_micros(1000 + noise % 2000));
}

/// A number above 0 for this host and PID namespace.
fn pid_space() -> i64 {
    let namespace = Path::new("/proc/self/ns/pid").metadata().map_or(0, |found| found.ino());
    let host = attribute("/proc/sys/kernel/hostname").unwrap_or_default();
    1 + i64::from(stable_number(format!("{host} {namespace}").as_bytes()) as u32)
}

fn set(file: &File, kind: libc::c_int, byte: i64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&range(kind, byte, byte + 1))).map(drop)
}

/// The first byte of each lock that others have in `start..end`.
fn locked_bytes(file: &File, start: i64, end: i64) -> nix::Result<Vec<i64>> {
    let (mut bytes, mut ranges) = (Vec::new(), vec![(start, end)]);
    while let Some((start, end)) = ranges.pop() {
        let mut found = range(F_WRLCK, start, end);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
        if libc::c_int::from(found.l_type) != F_UNLCK {
            // The kernel names any one of the locks, so both sides of it remain to be searched.
            let after =
                if found.l_len == 0 { end } else { found.l_start.saturating_add(found.l_len) };
            bytes.push(found.l_start);
            ranges.extend([(start, found.l_start), (after, end)].iter().filter(|(a, b)| a < b));
        }
    }
    Ok(bytes)
}

fn range(kind: libc::c_int, start: i64, end: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: start, l_len: end - start, l_pid: 0 }
}
