//! An unprivileged user of a simulated host.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{command, mount, write};

pub struct User {
    pub home: PathBuf,
}

impl User {
    pub const NAME: &str = "tester";
    pub const ID: u32 = 4242;

    pub fn add() -> Result<Self> {
        let (name, id, home) = (Self::NAME, Self::ID, String::from("/var/home"));
        mount("tmpfs", &home, "mode=755")?;
        for (file, line) in [
            ("passwd", format!("{name}:x:{id}:{id}::{home}:/bin/sh")),
            ("group", format!("{name}:x:{id}:")),
            ("subuid", format!("{name}:400000:65536")),
            ("subgid", format!("{name}:400000:65536")),
        ] {
            let path = format!("/etc/{file}");
            write(&path, fs::read_to_string(&path).unwrap_or_default() + &line + "\n")?;
        }
        for dir in [&home, &format!("/run/user/{id}")] {
            fs::create_dir_all(dir)?;
            chown(dir, Some(id), Some(id))?;
        }
        fs::set_permissions(format!("/run/user/{id}"), PermissionsExt::from_mode(0o700))?;
        Ok(Self { home: home.into() })
    }

    pub fn command(&self, words: &str) -> Command {
        let id = Self::ID;
        let mut command =
            command(&format!("setpriv --reuid {id} --regid {id} --clear-groups {words}"));
        command.env("HOME", &self.home).env("USER", Self::NAME).current_dir(&self.home);
        command.env("XDG_RUNTIME_DIR", format!("/run/user/{id}"));
        command
    }
}
