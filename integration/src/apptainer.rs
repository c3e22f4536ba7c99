//! Real Apptainer on a simulated host, run by a user who is not root.

use std::process::Command;

use anyhow::Result;

use crate::host;
use crate::podman::podman;
use crate::shell::{Outcome, SCRATCH};
use crate::user::User;

/// Converts one of root's Podman images into a directory named `image` in the user's home.
pub fn import(user: &User, image: &str) -> Result<()> {
    let archive = format!("{SCRATCH}/{image}.tar");
    podman(None, &format!("save --output {archive} {image}")).succeed()?;
    apptainer(user, &format!("build --sandbox {image} docker-archive:{archive}"))?
        .succeed()
        .map(drop)
}

pub fn apptainer(user: &User, words: &str) -> Result<Command> {
    let programs = host::tool("apptainer")?.join("bin");
    let mut command = user.command(&format!("{}/apptainer {words}", programs.display()));
    command.env("PATH", format!("{}:{}", host::PATH, programs.display()));
    command.env("APPTAINER_TMPDIR", &user.home);
    Ok(command)
}
