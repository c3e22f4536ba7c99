//! A real Docker daemon on a simulated host, with gpushim as a runtime.

use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::json;

use crate::host;
use crate::shell::{Outcome, SCRATCH, command, link, on_path, run, start_daemon, write};
use crate::user::User;

pub const IMAGE: &str = "test-image";

pub const CONFIG: &str = "/etc/docker/daemon.json";

/// Sets the daemon up with gpushim, starts it, and imports `image` as `IMAGE`.
pub fn start(image: &Path) -> Result<()> {
    configure()?;
    run("gpushimctl install docker")?;
    start_as_configured(image).map(drop)
}

/// Writes a configuration that knows nothing of gpushim.
pub fn configure() -> Result<()> {
    let legacy =
        on_path("iptables-legacy").context("iptables is missing; run integration/test.sh")?;
    link(legacy, "/usr/local/sbin/iptables")?;
    let settings = json!({
    "data-root": format!("{SCRATCH}/docker"),
    "exec-opts": ["native.cgroupdriver=cgroupfs"],
    });
    write(CONFIG, format!("{settings:#}\n"))
}

/// Starts the daemon, which is killed when the host ends, and imports `image` as `IMAGE`.
pub fn start_as_configured(image: &Path) -> Result<Child> {
    let (daemon, _) =
        start_daemon(&mut command("dockerd"), || docker("version").succeed().is_ok())?;
    docker(&format!("import {} {IMAGE}", archive(image)?)).succeed().map(|_| daemon)
}

/// Starts a daemon for `user`, as `dockerd-rootless.sh` does, and imports `image`.
pub fn start_rootless(image: &Path, user: &User) -> Result<()> {
    host::add_packages("podman")?;
    host::add_packages("rootless")?;
    host::char_device("/dev/net/tun", 10, 200)?;
    let mut daemon = user.command(
        "rootlesskit --net=slirp4netns --copy-up=/etc --copy-up=/run --propagation=rslave sh -c",
    );
    daemon.arg("rm -f /run/docker /run/containerd; exec dockerd --rootless --bridge none --iptables=false --storage-driver vfs");
    start_daemon(&mut daemon, || rootless(user, "version").succeed().is_ok())?;
    rootless(user, &format!("import {} {IMAGE}", archive(image)?)).succeed().map(drop)
}

pub fn rootless(user: &User, words: &str) -> Command {
    user.command(&format!("docker --host unix:///run/user/{}/docker.sock {words}", User::ID))
}

/// Packs `image` as a tar file, and returns its path.
pub fn archive(image: &Path) -> Result<String> {
    let archive = format!("{SCRATCH}/image.tar");
    run(&format!("tar -C {} -cf {archive} .", image.display())).map(|_| archive)
}

pub fn docker(words: &str) -> Command {
    command(&format!("docker --config {SCRATCH}/docker-client {words}"))
}
