//! Finding the engines on this host.

use clap::ValueEnum;

use super::engine::Engine;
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
