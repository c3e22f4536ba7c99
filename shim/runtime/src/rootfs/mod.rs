//! A root whose content is not trusted: every path is resolved inside it by the kernel.

pub mod loader_cache;

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use gpushim_cdi::files;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::{Mode, SFlag, fstat, mkdirat};

pub struct Root(OwnedFd);

impl Root {
    pub fn open(path: &Path) -> nix::Result<Self> {
        open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).map(Self)
    }

    /// A handle that neither reads nor opens the file. It may lie in one of the root's mounts.
    pub fn find(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.resolve(path, OFlag::empty(), ResolveFlag::empty())
    }

    /// As `find`, for a path that the runtime made, and in which any link would be the image's.
    pub fn find_direct(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.resolve(path, OFlag::empty(), ResolveFlag::RESOLVE_NO_SYMLINKS)
    }

    /// A folder of the image itself. A link can lead into a volume, which is the host's.
    pub fn own_dir(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.resolve(path, OFlag::O_DIRECTORY, ResolveFlag::RESOLVE_NO_XDEV)
    }

    /// As `own_dir`, making the folders that are missing.
    pub fn make_own_dir(&self, path: &Path) -> nix::Result<OwnedFd> {
        match (self.own_dir(path), path.parent().zip(path.file_name())) {
            (Err(Errno::ENOENT), Some((parent, name))) => {
                match mkdirat(self.make_own_dir(parent)?, name, Mode::from_bits_truncate(0o755)) {
                    Ok(()) | Err(Errno::EEXIST) => self.own_dir(path),
                    Err(error) => Err(error),
                }
            }
            (found, _) => found,
        }
    }

    /// A regular file of the image itself.
    pub fn own_file(&self, path: &Path) -> Option<OwnedFd> {
        self.resolve(path, OFlag::empty(), ResolveFlag::RESOLVE_NO_XDEV).ok().filter(is_regular)
    }

    /// The content of a regular file of the image itself, or `None` if there is no such file.
    pub fn read_own(&self, path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
        self.own_file(path).map(|file| files::read(&path_of(&file), limit)).transpose()
    }

    fn resolve(&self, path: &Path, flags: OFlag, resolve: ResolveFlag) -> nix::Result<OwnedFd> {
        let how = OpenHow::new()
            .flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(resolve | ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        // The kernel gives up on ".." whenever anything on the node is renamed or mounted meanwhile.
        let mut attempts = std::iter::repeat_with(|| openat2(&self.0, path, how)).take(128);
        attempts.find(|opened| !matches!(opened, Err(Errno::EAGAIN))).unwrap_or(Err(Errno::EAGAIN))
    }
}

/// A path that leads to just the file that `handle` holds.
pub fn path_of(handle: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn is_regular(handle: &OwnedFd) -> bool {
    fstat(handle).is_ok_and(|stat| stat.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFREG.bits())
}
