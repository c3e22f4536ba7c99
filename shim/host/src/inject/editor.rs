//! Every addition to an image goes through here, which refuses it or journals it as the root requires.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::driver::{RootWrites, is_in_driver_dir};
use gpushim_core::wire::image::{
    JOURNAL, LIBRARIES_READY, UNTOUCHED_SINCE, journal_entry, journal_paths,
};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, fstat, mkdirat};
use nix::unistd::{UnlinkatFlags, fchownat, geteuid, symlinkat, unlinkat};

use crate::log::PassOver;
use crate::system::replace::{Access, replace, replace_keeping_time};
use crate::system::rootfs::{Root, path_of};

const MAX_JOURNAL_BYTES: u64 = 1 << 20;

pub struct Editor<'a> {
    pub image: &'a Root,
    writes: RootWrites,
    /// Open if the additions are to be removed when the container stops.
    journal: Option<File>,
    /// The entries that the journal had when it was opened.
    listed: HashSet<OsString>,
    /// The journal ended with `LIBRARIES_READY`.
    pub has_libraries: bool,
}

impl<'a> Editor<'a> {
    pub fn new(image: &'a Root, writes: RootWrites) -> Self {
        let mut editor =
            Self { image, writes, journal: None, listed: HashSet::new(), has_libraries: false };
        if writes == RootWrites::UntilStop {
            editor.journal = editor.open_journal().pass_over("cannot keep a journal in the image");
            let journal = read_journal(image).unwrap_or_default();
            let paths = journal_paths(&journal);
            editor.has_libraries =
                paths.last().is_some_and(|last| last.as_os_str() == LIBRARIES_READY);
            editor.listed.extend(paths.into_iter().map(OsString::from));
        }
        editor
    }

    /// Whether the additions will be removed again.
    pub fn is_temporary(&self) -> bool {
        self.journal.is_some()
    }

    /// The image's directory at `path`, which is created if it is missing.
    pub fn dir(&self, path: &Path) -> io::Result<OwnedFd> {
        self.check_writable()?;
        if let (Err(Errno::ENOENT), Some(parent)) = (self.image.image_dir(path), path.parent()) {
            let (parent, name) = (self.dir(parent)?, path.file_name().unwrap_or_default());
            self.note([path])?;
            match mkdirat(&parent, name, Mode::from_bits_truncate(0o755)) {
                Ok(()) => self.give_to_owner(&parent, [name]),
                Err(Errno::EEXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.image.image_dir(path)?)
    }

    /// A file to mount over: the image's regular file at `path`, or else a new empty one. Unlike a
    /// symbolic link, an empty file does not stop other tools from mounting there in a committed image.
    pub fn mount_point(&self, path: &Path) -> Result<OwnedFd> {
        if let Some(file) = self.image.image_file(path) {
            return Ok(file);
        }
        let (dir, name) =
            (self.dir(&path.with_file_name(""))?, path.file_name().unwrap_or_default());
        self.note([path])?;
        let created = create_empty(&dir, name.as_ref()).or_else(|_| {
            self.remove_old_link(path);
            create_empty(&dir, name.as_ref())
        });
        if created.pass_over(path.display()).is_some() {
            self.give_to_owner(&dir, [name]);
        }
        self.image.image_file(path).context("it is not a regular file of the image")
    }

    /// Earlier releases made links to the driver where there now are mount points.
    pub fn remove_old_link(&self, path: &Path) {
        let name = path.file_name().unwrap_or_default();
        if self.check_writable().is_ok()
            && let Ok(dir) = self.image.image_dir(&path.with_file_name(""))
            && readlinkat(&dir, name).is_ok_and(|target| is_in_driver_dir(target.as_ref()))
        {
            unlinkat(&dir, name, UnlinkatFlags::NoRemoveDir).pass_over(path.display());
        }
    }

    /// Makes each name in the directory `path` a link to its target. An existing link is replaced if
    /// `may_replace` says so of its target. Returns the indices of the links that could not be made.
    pub fn link_all(
        &self,
        path: &Path,
        links: &[(&str, PathBuf)],
        may_replace: impl Fn(&Path) -> bool,
    ) -> Vec<usize> {
        let open = || {
            let dir = self.dir(path)?;
            self.note(links.iter().map(|(name, _)| path.join(name)))?;
            anyhow::Ok(dir)
        };
        let dir = open().pass_over(format_args!("the image's {}", path.display()));
        let is_made = |(name, target): &(&str, PathBuf)| {
            dir.as_ref()
                .is_some_and(|dir| link(dir, name, target, &may_replace).pass_over(name).is_some())
        };
        let (made, failed): (Vec<_>, _) =
            (0..links.len()).partition(|index| is_made(&links[*index]));
        if let Some(dir) = &dir {
            self.give_to_owner(dir, made.into_iter().map(|index| links[index].0.as_ref()));
        }
        failed
    }

    /// Adds a file that the image lacks. It is removed later, unless the container has changed it.
    pub fn create(&self, path: &Path, content: &[u8]) -> Result<()> {
        if let Some(old) = self.image.read_image_file(path, content.len() as u64)? {
            ensure!(
                self.listed.contains(path.as_os_str()) && old == content,
                "the image has this file"
            );
            return Ok(());
        }
        let dir = self.dir(&path.with_file_name(""))?;
        self.note([path])?;
        let mut file =
            File::from(create_empty(&dir, path.file_name().unwrap_or_default().as_ref())?);
        file.write_all(content)?;
        Ok(file.set_modified(UNIX_EPOCH + Duration::from_secs(UNTOUCHED_SINCE.into()))?)
    }

    /// Replaces or creates a file. `is_new` has it removed later, if it is empty by then.
    pub fn write(&self, path: &Path, content: &[u8], is_new: bool) -> Result<()> {
        let dir = self.dir(&path.with_file_name(""))?;
        if is_new {
            self.note([path])?;
        }
        let name = path.file_name().unwrap_or_default();
        let file = path_of(&dir).join(name);
        ensure!(
            !file.is_symlink() || self.image.image_file(path).is_none(),
            "the image's link would be lost"
        );
        let replace = if self.is_temporary() { replace_keeping_time } else { replace };
        replace(&file, content, Access::PUBLIC)?;
        self.give_to_owner(&dir, [name]);
        Ok(())
    }

    /// Treats paths that the runtime has created as gpushim's additions.
    pub fn adopt(&self, paths: &[PathBuf]) -> io::Result<()> {
        for path in paths.iter().filter(|_| self.writes == RootWrites::Permanent) {
            // A path that has a mount on it is not found, which keeps the host's files from being changed.
            if self.image.image_dir(path).is_ok()
                && let Some(parent) =
                    self.image.image_dir(&path.with_file_name("")).pass_over(path.display())
            {
                self.give_to_owner(&parent, path.file_name());
            }
        }
        self.note(paths)
    }

    /// After a start by root, the owner of a user's directory or of a remapped layer must still be able to
    /// replace or delete what is in it.
    fn give_to_owner<'n>(&self, dir: &OwnedFd, names: impl IntoIterator<Item = &'n OsStr>) {
        if let Some(owner) = fstat(dir).pass_over("a directory of the image")
            && owner.st_uid != geteuid().as_raw()
        {
            let (uid, gid) = (Some(owner.st_uid.into()), Some(owner.st_gid.into()));
            for name in names {
                fchownat(dir, name, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)
                    .pass_over(name.display());
            }
        }
    }

    /// Appends one of the journal's special entries.
    pub fn mark(&self, entry: &str) -> io::Result<()> {
        self.journal
            .as_ref()
            .map_or(Ok(()), |mut journal| journal.write_all(&journal_entry(entry.as_ref())))
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.writes {
            RootWrites::None => Err(io::Error::other("this root is never written to")),
            RootWrites::UntilStop | RootWrites::Permanent => Ok(()),
        }
    }

    /// A path is journaled before it is created, so that a killed hook leaves nothing unlisted.
    fn note(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> io::Result<()> {
        if let Some(mut journal) = self.journal.as_ref() {
            let new =
                paths.into_iter().filter(|path| !self.listed.contains(path.as_ref().as_os_str()));
            let entries = new.flat_map(|path| journal_entry(path.as_ref()));
            journal.write_all(&entries.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// An image that was committed while its container ran has a journal already, which is continued.
    fn open_journal(&self) -> Result<File> {
        let root = self.image.image_dir("/".as_ref())?;
        create_empty(&root, JOURNAL.trim_start_matches('/').as_ref()).pass_over(JOURNAL);
        self.image.find_without_links(JOURNAL.as_ref())?;
        let file = self.image.image_file(JOURNAL.as_ref()).context("it is not a regular file")?;
        Ok(OpenOptions::new().append(true).open(path_of(&file))?)
    }
}

/// Returns `None` if the image has no journal, or it cannot be read.
pub fn read_journal(image: &Root) -> Option<Vec<u8>> {
    image.read_image_file(JOURNAL.as_ref(), MAX_JOURNAL_BYTES).pass_over(JOURNAL).flatten()
}

fn link(
    dir: &OwnedFd,
    name: &str,
    target: &Path,
    may_replace: impl Fn(&Path) -> bool,
) -> nix::Result<()> {
    match symlinkat(target, dir, name) {
        Err(Errno::EEXIST) => {
            let old = PathBuf::from(readlinkat(dir, name)?);
            if old == target {
                return Ok(());
            }
            if !may_replace(&old) {
                return Err(Errno::EEXIST);
            }
            unlinkat(dir, name, UnlinkatFlags::NoRemoveDir)?;
            symlinkat(target, dir, name)
        }
        made => made,
    }
}

fn create_empty(dir: &OwnedFd, name: &Path) -> nix::Result<OwnedFd> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    openat(dir, name, flags, Mode::from_bits_truncate(0o644))
}
