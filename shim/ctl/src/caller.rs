//! Who runs gpushimctl, and which programs they have.

use std::env;
use std::path::PathBuf;

use gpushim::sys::{in_user_namespace, programs_in};

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root() && !in_user_namespace()
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
    programs_in(dirs, program).next()
}
