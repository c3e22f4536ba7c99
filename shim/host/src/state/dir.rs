//! Choosing the caller's state directory.
//!
//! Engines do not pass the same environment to every call, so the choice depends on the user's ID and
//! on which directories exist.

use std::env;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::libc::{S_ISVTX, S_IWGRP, S_IWOTH};
use nix::unistd::{AccessFlags, access, geteuid};

use crate::log::PassOver;
use crate::system::files::{create_dir, names_in};
use crate::system::privileges::outer_uid;
use crate::system::trust;

/// Root's state directory. Any user may read the inventory in it.
pub const HOST_DIR: &str = "/run/gpushim";

const SHARED_PARENT: &str = "/tmp";

/// The caller's state directory. Root's may not exist yet.
pub fn dir() -> Result<PathBuf> {
    if is_hosts_root() {
        return host_dir();
    }
    // A directory that exists comes first, because /run/user/UID appears whenever its user logs in.
    if let Some(dir) = existing_user_dirs().next() {
        return Ok(dir);
    }
    let [of_login, of_environment] = runtime_dirs();
    let create = |parent: PathBuf| create_in(&parent).pass_over(parent.display());
    if let Some(dir) = of_login.and_then(create) {
        return Ok(dir);
    }
    create_in(SHARED_PARENT.as_ref())
        .or_else(|error| of_environment.and_then(create).ok_or(error))
        .context("gpushim has no state directory; set XDG_RUNTIME_DIR to a directory of yours")
}

/// A rootless engine starts gpushim as root of a user namespace, which may have a private /run.
fn is_hosts_root() -> bool {
    geteuid().is_root() && outer_uid().is_root() && access("/run", AccessFlags::W_OK).is_ok()
}

fn host_dir() -> Result<PathBuf> {
    let dir = Path::new(HOST_DIR);
    let checked = match trust::check(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // If /run is like /tmp, as it is in some containers, another user could make it first.
            if trust::check("/run".as_ref()).is_ok() {
                return Ok(dir.into());
            }
            create_dir(dir, 0o755)?;
            trust::check(dir)
        }
        checked => checked,
    };
    checked.with_context(|| format!("another user may have written {HOST_DIR}, so remove it"))?;
    Ok(dir.into())
}

/// /tmp is listed only if none of the usual directories exists.
fn existing_user_dirs() -> impl Iterator<Item = PathBuf> {
    let shared = Some(PathBuf::from(SHARED_PARENT)).filter(|dir| protects_entries(dir));
    let parents = runtime_dirs().into_iter().chain([shared.clone()]).flatten();
    let numbered = shared.into_iter().flat_map(|parent| {
        let prefix = name() + ".";
        let names = names_in(&parent).into_iter().filter(move |name| name.starts_with(&prefix));
        names.map(move |name| parent.join(name))
    });
    parents.map(|parent| parent.join(name())).chain(numbered).filter(|dir| is_private(dir))
}

/// The directories that the login manager and the environment give this user.
fn runtime_dirs() -> [Option<PathBuf>; 2] {
    let of_login = PathBuf::from(format!("/run/user/{}", outer_uid()));
    let of_environment = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let is_usable = |dir: &PathBuf| dir.is_absolute() && trust::check(dir).is_ok();
    [Some(of_login).filter(is_usable), of_environment.filter(is_usable)]
}

/// Anyone can take a name in /tmp, so this adds a number to the name until one is free. Calls that
/// run at the same time arrive at the same number.
fn create_in(parent: &Path) -> Result<PathBuf> {
    ensure!(protects_entries(parent), "others can replace the entries of {}", parent.display());
    let mut dir = parent.join(name());
    for number in 1u64.. {
        let was_taken = match DirBuilder::new().mode(0o700).create(&dir) {
            Ok(()) => false,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => true,
            Err(error) => bail!("cannot make {}: {error}", dir.display()),
        };
        if is_private(&dir) {
            break;
        }
        // A filesystem that keeps no owners or modes would otherwise be filled with directories.
        ensure!(was_taken, "{} cannot be made private", dir.display());
        dir = parent.join(format!("{}.{number}", name()));
    }
    Ok(dir)
}

fn name() -> String {
    format!("gpushim-{}", outer_uid())
}

fn protects_entries(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|dir| dir.mode() & S_IWOTH == 0 || dir.mode() & S_ISVTX != 0)
}

fn is_private(dir: &Path) -> bool {
    dir.symlink_metadata().is_ok_and(|dir| {
        dir.is_dir() && dir.uid() == geteuid().as_raw() && dir.mode() & (S_IWGRP | S_IWOTH) == 0
    })
}
