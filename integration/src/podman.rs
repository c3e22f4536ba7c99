//! Real Podman on a simulated host.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::docker::{IMAGE, archive};
use crate::host;
use crate::shell::{Outcome, command, mount, write};
use crate::user::User;

const SETTINGS: &str = r#"[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "none"

[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
"#;

/// Installs Podman, and imports `image` as `IMAGE` for root or for `user`.
pub fn install(image: &Path, user: Option<&User>) -> Result<()> {
    host::add_packages("podman")?;
    write("/etc/containers/containers.conf", SETTINGS)?;
    write(
        "/etc/containers/storage.conf",
        "[storage]\ndriver = \"vfs\"\nrunroot = \"/run/containers\"\ngraphroot = \"/var/lib/containers\"\n",
    )?;
    mount("tmpfs", "/var/lib/containers", "")?;
    podman(user, &format!("import {} {IMAGE}", archive(image)?)).succeed().map(drop)
}

pub fn podman(user: Option<&User>, words: &str) -> Command {
    let words = format!("podman {words}");
    user.map_or_else(|| command(&words), |user| user.command(&words))
}
