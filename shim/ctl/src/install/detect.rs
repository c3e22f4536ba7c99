//! Finding the engines on this host, and where each keeps its configuration.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use gpushim_host::log::PassOver;

use super::engine::Engine;
use super::format::Format;
use super::plan::{containerd, k3s};
use crate::caller::{is_root, on_path, xdg_dir};

/// The engines on this host that the caller has the privileges to set up.
pub fn engines() -> Vec<Engine> {
    Engine::value_variants().iter().copied().filter(|engine| is_present(*engine)).collect()
}

fn is_present(engine: Engine) -> bool {
    let has = |program| on_path(program).is_some();
    match engine {
        Engine::Docker => has("dockerd") && (is_root() || has_rootless_docker()),
        Engine::Podman => has("podman"),
        Engine::Enroot => has("enroot"),
        // Without a kubelet, this containerd is probably Docker's, and runs no pods.
        Engine::Containerd => is_root() && has("containerd") && has("kubelet"),
        Engine::K3s => is_root() && has("k3s"),
        Engine::Crio => is_root() && has("crio"),
        Engine::Slurm => is_root() && has("slurmd"),
    }
}

fn has_rootless_docker() -> bool {
    xdg_dir("XDG_DATA_HOME", ".local/share").is_ok_and(|dir| dir.join("docker").exists())
}

/// The file (for enroot, the directory) that an install changes when `--config` is not given.
pub fn default_config(engine: Engine) -> Result<PathBuf> {
    Ok(match engine {
        Engine::Docker => config_dir()?.join("docker/daemon.json"),
        Engine::Podman => config_dir()?.join("containers/containers.conf.d/50-gpushim.conf"),
        Engine::Enroot if is_root() => enroot_system_dir(),
        Engine::Enroot => config_dir()?.join("enroot"),
        Engine::Containerd => containerd::MAIN_FILE.into(),
        Engine::K3s => k3s_template(),
        Engine::Crio => "/etc/crio/crio.conf.d/99-gpushim.conf".into(),
        Engine::Slurm => slurm_conf().with_file_name("oci.conf"),
    })
}

fn config_dir() -> Result<PathBuf> {
    if is_root() { Ok("/etc".into()) } else { xdg_dir("XDG_CONFIG_HOME", ".config") }
}

fn slurm_conf() -> PathBuf {
    env::var_os("SLURM_CONF").map_or("/etc/slurm/slurm.conf".into(), PathBuf::from)
}

/// The directory of enroot's system-wide configuration.
pub fn enroot_system_dir() -> PathBuf {
    if let Some(dir) = env::var_os("ENROOT_SYSCONF_PATH") {
        return dir.into();
    }
    // An enroot that was built from source has its `etc` directory beside its `bin` directory.
    if let Some(program) = on_path("enroot")
        && let Some(program) = program.canonicalize().pass_over("cannot resolve the path of enroot")
        && let Some(bin) = program.parent()
        && bin.with_file_name("etc/enroot").exists()
    {
        return bin.with_file_name("etc/enroot");
    }
    "/etc/enroot".into()
}

/// The template that exists, or else the one for the configuration version that k3s generates.
fn k3s_template() -> PathBuf {
    let dir = Path::new("/var/lib/rancher/k3s/agent/etc/containerd");
    let (v3, v2) = (dir.join(k3s::V3_TEMPLATE), dir.join(k3s::V2_TEMPLATE));
    let generates_v3 = || {
        let read = || Format::Toml.parse(&fs::read_to_string(dir.join(k3s::GENERATED_FILE))?);
        read()
            .pass_over("cannot read k3s's config.toml")
            .is_some_and(|config| config["version"] == 3)
    };
    if v3.exists() || (!v2.exists() && generates_v3()) { v3 } else { v2 }
}
