//! Keeping a hook's error where an administrator can find it.

use anyhow::Error;
use gpushim_core::text::one_line;
use gpushim_host::log::PassOver;
use gpushim_host::state;
use gpushim_host::system::files::is_same_file;
use gpushim_host::system::replace::{Access, replace};

/// crun discards a hook's output, so in that case the error is also kept in a file.
pub fn keep_if_unseen(error: &Error) {
    if is_same_file("/proc/self/fd/2", "/dev/null")
        && let Some(dir) = state::dir().pass_over("the state directory")
    {
        let line = one_line(&format!("{error:#}")) + "\n";
        replace(&dir.join("last-hook-error"), line.as_bytes(), Access::PRIVATE)
            .pass_over("last-hook-error");
    }
}
