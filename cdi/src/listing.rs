//! Listing a folder in four system calls. The C library's way takes 32 KB of the heap for each.

use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawDir, openat};

pub struct Entry {
    pub name: OsString,
    pub inode: u64,
    pub(crate) is_regular: bool,
}

/// In the filesystem's order, without `.` and `..`.
pub fn list(dir: &Path) -> io::Result<Vec<Entry>> {
    list_below(CWD, dir, usize::MAX)
}

/// At most `limit` entries of the folder at `path` in `dir`.
pub(crate) fn list_below(dir: BorrowedFd, path: &Path, limit: usize) -> io::Result<Vec<Entry>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut listing = RawDir::new(openat(dir, path, flags, Mode::empty())?, &mut buffer);
    let mut entries = Vec::new();
    while entries.len() < limit
        && let Some(entry) = listing.next().transpose()?
    {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            let is_regular = entry.file_type() == FileType::RegularFile;
            entries.push(Entry { name: name.into(), inode: entry.ino(), is_regular });
        }
    }
    Ok(entries)
}
