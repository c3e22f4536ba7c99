//! Acting as `nvidia-ctk hook` or `nvidia-cdi-hook`, when gpushim is called by one of those names.

use std::ffi::OsString;

use anyhow::{Context, Result};
use gpushim_core::wire::toolkit_hook::Task;
use gpushim_host::inject::toolkit::carry_out;

use crate::oci_state::OciState;

pub fn run(args: &[OsString]) -> Result<()> {
    let args: Vec<String> = args.iter().map(|arg| arg.to_string_lossy().into()).collect();
    let task = Task::parse_call(&args).context(
        "this nvidia-ctk is a link to gpushim, and has only the command `hook`; see `gpushimctl --help`",
    )??;
    carry_out(&task, &OciState::read()?.edited_container()?)
}
