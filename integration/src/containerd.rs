//! Real containerd on a simulated host, with its CRI plugin.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::docker::archive;
use crate::shell::{Outcome, SCRATCH, command, run, scratch_dir, start_daemon, write};

pub const CONFIG: &str = "/etc/containerd/config.toml";
/// The image of every pod and of its sandbox.
pub const IMAGE: &str = "test-image:1";

/// Writes a configuration that knows nothing of gpushim.
pub fn configure() -> Result<()> {
    let settings = format!(
        r#"# The site's settings.
version = 2
root = "{SCRATCH}/containerd"

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{IMAGE}"
  enable_cdi = true
  # Root here may lack CAP_SYS_RESOURCE.
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  cni.bin_dir = "/opt/cni/bin"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
    SystemdCgroup = false # the host has no systemd
"#
    );
    write(CONFIG, settings)?;
    let ipam = json!({ "type": "host-local", "subnet": "10.88.0.0/16", "dataDir": format!("{SCRATCH}/pod-leases") });
    let network = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam": ipam }] });
    write("/etc/cni/net.d/10-pods.conflist", network.to_string())
}

pub fn start() -> Result<std::process::Child> {
    let (daemon, _) = start_daemon(&mut command("containerd"), || {
        Path::new("/run/containerd/containerd.sock").exists() && ctr("version").succeed().is_ok()
    })?;
    Ok(daemon)
}

/// Imports the root filesystem `image` under `name`.
pub fn import(image: &Path, name: &str) -> Result<()> {
    let dir = scratch_dir("oci")?;
    std::fs::rename(archive(image)?, dir.join("layer.tar"))?;
    let sum = command("sha256sum layer.tar").current_dir(&dir).succeed()?;
    let layer = format!("sha256:{}", sum.split(' ').next().context("no sum")?);
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "rootfs": { "type": "layers", "diff_ids": [layer] },
        "config": { "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": ["sleep", "3600"] },
    });
    write(dir.join("config.json"), config.to_string())?;
    write(
        dir.join("manifest.json"),
        json!([{ "Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"] }])
            .to_string(),
    )?;
    let file = archive(&dir)?;
    run(&format!("ctr --namespace k8s.io images import {file}")).map(drop)
}

pub fn ctr(words: &str) -> Command {
    command(&format!("ctr --namespace k8s.io {words}"))
}

/// Returns the image name `name` as `ctr` spells it.
pub fn full_name(name: &str) -> Result<String> {
    let listed = ctr("images list --quiet").succeed()?;
    listed.lines().find(|line| line.ends_with(name)).map(String::from).context("no such image")
}
