//! The user who runs gpushimctl: their privileges, programs and directories.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gpushim_host::system::privileges::in_user_namespace;
use gpushim_host::system::programs::trusted_program_in;

/// Whether the caller is root on the host, and not merely in a user namespace.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root() && !in_user_namespace()
}

/// Finds `program` in `PATH`, or in the `sbin` directories that a user's `PATH` often lacks.
pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
    trusted_program_in(dirs, program)
}

/// The XDG base directory that `variable` names, or else `default` below the home directory.
pub fn xdg_dir(variable: &str, default: &str) -> Result<PathBuf> {
    match env::var_os(variable).map(PathBuf::from) {
        Some(dir) if dir.is_absolute() => Ok(dir),
        _ => Ok(env::home_dir().context("HOME is not set")?.join(default)),
    }
}
