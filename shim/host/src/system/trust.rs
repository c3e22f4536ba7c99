//! Whether another user can change what a path leads to.
//!
//! gpushim usually runs as root. It checks each file that it obeys, runs or loads, with every
//! directory and link on the way. Nobody else can change a path that passes, so it is still safe to
//! open after the check.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Component, Path, PathBuf};

use nix::libc::{S_ISVTX, S_IWGRP, S_IWOTH};
use nix::unistd::{getegid, geteuid};

use super::privileges::in_user_namespace;
use crate::log::PassOver;

/// The kernel's limit on the symbolic links in one path.
const MAX_LINKS: u32 = 40;

/// Fails if anyone but root and the caller can change `path`. If there is no such path, the error is
/// `NotFound`, and the caller must not go on to open it.
pub fn check(path: &Path) -> io::Result<()> {
    Walk::along("/".as_ref(), &path::absolute(path)?, Owners::RootAndCaller)?.finish()
}

/// Fails if anyone but root can change `path`. This is for a directory that nobody has named. `path`
/// and its absolute links start at `tree`, which is not checked itself.
pub fn check_root_only(tree: &Path, path: &Path) -> io::Result<()> {
    Walk::along(tree, path, Owners::Root)?.finish()
}

/// A path that is to be mounted into a container. Others may write in it, as they do in `/dev/shm`.
pub struct MountSource {
    /// The path without symbolic links.
    pub path: PathBuf,
    pub metadata: Metadata,
    /// Another user could put something else at this path before it is mounted.
    pub is_replaceable: bool,
}

/// Fails if `path` leads through a link that another user may have made.
pub fn mount_source(path: &Path) -> io::Result<MountSource> {
    let walk = Walk::along("/".as_ref(), &path::absolute(path)?, Owners::RootAndCaller)?;
    let metadata = walk.at.symlink_metadata()?;
    Ok(MountSource { path: walk.at, metadata, is_replaceable: walk.is_replaceable })
}

#[derive(Clone, Copy, PartialEq)]
enum Owners {
    Root,
    RootAndCaller,
}

struct Walk<'a> {
    tree: &'a Path,
    owners: Owners,
    /// The host path that has been reached. It has no links below `tree`.
    at: PathBuf,
    /// The metadata of `at`, unless that is `tree`.
    reached: Option<Metadata>,
    links: u32,
    /// The first reason not to trust the path.
    doubt: Option<String>,
    /// Another user can put something else at `at`. Its owner can do that only in a sticky directory.
    is_replaceable: bool,
}

impl<'a> Walk<'a> {
    fn along(tree: &'a Path, path: &Path, owners: Owners) -> io::Result<Self> {
        let mut walk = Self {
            tree,
            owners,
            at: tree.into(),
            reached: None,
            links: 0,
            doubt: None,
            is_replaceable: false,
        };
        walk.follow(path)?;
        Ok(walk)
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => (self.at, self.reached) = (self.tree.into(), None),
                Component::ParentDir if self.at != self.tree => {
                    self.at.pop();
                    self.reached = Some(self.at.metadata()?).filter(|_| self.at != self.tree);
                }
                Component::Normal(name) => self.enter(self.at.join(name))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn enter(&mut self, path: PathBuf) -> io::Result<()> {
        let entry = path.symlink_metadata().map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })?;
        // Only its owner can replace an entry of a sticky directory, such as /tmp or /nix/store.
        let is_sticky = self.reached.as_ref().is_some_and(|dir| dir.mode() & S_ISVTX != 0);
        if !is_sticky {
            self.check_mode();
        }
        let doubt = self.doubt_owner(&path, &entry);
        self.is_replaceable = self.doubt.is_some() || (is_sticky && doubt.is_some());
        self.doubt = self.doubt.take().or(doubt);

        // The link of a descriptor, as in `<(command)`, need not lead to a path.
        let is_descriptor = self.at.starts_with("/proc") && self.at.ends_with("fd");
        if entry.is_symlink() && !is_descriptor {
            if let Some(doubt) = &self.doubt {
                return Err(refusal(format!("{} is a link, and {doubt}", path.display())));
            }
            self.links += 1;
            if self.links > MAX_LINKS {
                return Err(io::Error::other(format!("{} is in a loop of links", path.display())));
            }
            return self.follow(&fs::read_link(&path)?);
        }
        (self.at, self.reached) = (path, Some(entry));
        Ok(())
    }

    fn doubt_owner(&self, path: &Path, entry: &Metadata) -> Option<String> {
        let (path, owner) = (path.display(), entry.uid());
        if owner == 0 || (self.owners == Owners::RootAndCaller && owner == geteuid().as_raw()) {
            return None;
        }
        if !in_user_namespace() {
            return Some(format!("{path} does not belong to root; `chown root` it"));
        }
        // In a user namespace, root's files and other users' files show the same owner. Only in a
        // directory like /tmp could another user have made the entry without root's help.
        // Rootless Docker's /etc has that mode too, but is a private tmpfs of the caller's.
        let is_shared =
            |dir: &Metadata| dir.mode() & S_IWOTH != 0 && dir.uid() != geteuid().as_raw();
        let is_in_shared_dir = self.reached.as_ref().is_some_and(is_shared);
        let remedy = match self.owners {
            Owners::Root => "run `sudo gpushimctl discover` first",
            Owners::RootAndCaller if is_in_shared_dir => {
                "move it to a directory of root's or yours"
            }
            Owners::RootAndCaller => return None,
        };
        Some(format!("a rootless engine cannot see who owns {path}; {remedy}"))
    }

    fn check_mode(&mut self) {
        let Some(entry) = &self.reached else { return };
        let others_can_write = entry.mode() & S_IWOTH != 0
            || (entry.mode() & S_IWGRP != 0 && !self.trusts_group_of(entry));
        if others_can_write && self.doubt.is_none() {
            let path = self.at.display();
            self.doubt = Some(format!("users other than root can write {path}; `chmod go-w` it"));
        }
    }

    /// A umask of 002 makes every file writable by its owner's group.
    fn trusts_group_of(&self, entry: &Metadata) -> bool {
        let is_own = entry.gid() == 0 || entry.gid() == getegid().as_raw() || in_user_namespace();
        // With an access control list, the group's bits stand for everyone whom the list names.
        let has_acl =
            || rustix::fs::getxattr(&self.at, "system.posix_acl_access", &mut [0u8; 0]).is_ok();
        ((self.owners == Owners::RootAndCaller && is_own) || is_empty_staff(entry.gid()))
            && !has_acl()
    }

    fn finish(mut self) -> io::Result<()> {
        // The mode of /dev/null says nothing about what is read from it. A sticky directory fails
        // here, because others can add entries to it.
        if self.at != Path::new("/dev/null") {
            self.check_mode();
        }
        self.doubt.map_or(Ok(()), |doubt| Err(refusal(doubt)))
    }
}

/// Whether `gid` is the group `staff`, to which older Debian hosts give /usr/local, and nobody is in it.
/// Other groups without members do not count, because set-group-ID programs use them.
fn is_empty_staff(gid: u32) -> bool {
    let read = |path: &str| fs::read_to_string(path).pass_over(path);
    let [Some(groups), Some(users), Some(services)] =
        ["/etc/group", "/etc/passwd", "/etc/nsswitch.conf"].map(read)
    else {
        return false;
    };
    let gid = gid.to_string();
    let mut entries = groups.lines().filter(|line| field(line, 2) == gid).peekable();
    let is_empty = entries.peek().is_some()
        && entries.all(|line| field(line, 0) == "staff" && field(line, 3).is_empty())
        && !users.lines().any(|line| field(line, 3) == gid);
    // A directory service, such as LDAP or NIS, could add members that these files do not list.
    let is_local = services
        .lines()
        .filter(|line| ["passwd", "group", "initgroups"].contains(&field(line, 0)))
        .flat_map(|line| field(line, 1).split_whitespace())
        .all(|service| {
            ["files", "compat", "systemd"].contains(&service) || service.starts_with('[')
        })
        && !groups.lines().chain(users.lines()).any(|line| line.starts_with('+'));
    is_empty && is_local
}

fn field(line: &str, index: usize) -> &str {
    line.split(':').nth(index).unwrap_or_default().trim()
}

fn refusal(reason: String) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, reason)
}
