//! A real Docker daemon on a simulated node, with gpushim as a runtime.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::shell::{Outcome, SCRATCH, command, link, on_path, run, start_daemon, write};

pub const IMAGE: &str = "test-image";

/// Starts the daemon, which ends with the node, and imports `image` as `IMAGE`.
pub fn start(image: &Path) -> Result<()> {
    let legacy =
        on_path("iptables-legacy").context("iptables is missing; run integration/test.sh")?;
    link(legacy, "/usr/local/sbin/iptables")?;
    let settings = json!({
        "data-root": format!("{SCRATCH}/docker"),
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "runtimes": { "gpushim": { "path": "/usr/local/bin/gpushim" } },
    });
    write("/etc/docker/daemon.json", settings.to_string())?;
    start_daemon(&mut command("dockerd"), || docker("version").succeed().is_ok())?;

    docker(&format!("import {} {IMAGE}", archive(image)?)).succeed().map(drop)
}

/// The path of a tar file that holds `image`.
pub fn archive(image: &Path) -> Result<String> {
    let archive = format!("{SCRATCH}/image.tar");
    run(&format!("tar -C {} -cf {archive} .", image.display())).map(|_| archive)
}

pub fn docker(words: &str) -> Command {
    command(&format!("docker --config {SCRATCH}/docker-client {words}"))
}
