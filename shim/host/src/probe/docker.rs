//! Whether Docker gave a container a network. Its bundle is the same with `--network none` as
//! without, so the answer comes from the files in which Docker keeps the container's settings.

use std::path::Path;

use anyhow::{Context, Result};
use gpushim_core::container::Container;
use gpushim_core::facts::network::DockerNetwork;
use serde_json::{Value, json};

use crate::system::files;

const MAX_BYTES: u64 = 16 << 20;
/// Docker mounts these from the directory that has the container's settings.
const MOUNTED_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

/// Returns `None` for a container that is not Docker's.
pub(super) fn network(container: &Container) -> Option<DockerNetwork> {
    let Some(dir) = settings_dir(container) else {
        // "moby" is Docker's namespace in containerd.
        let is_dockers = container.dir.parent().is_some_and(|dir| dir.ends_with("moby"));
        let cause = || format!("volumes replace {}", MOUNTED_FILES.join(", "));
        return is_dockers.then(|| DockerNetwork::Unknown(cause()));
    };
    Some(read(dir).unwrap_or_else(|error| DockerNetwork::Unknown(format!("{error:#}"))))
}

fn settings_dir(container: &Container) -> Option<&Path> {
    let expected = Path::new("containers").join(container.dir.file_name()?);
    let mounts = MOUNTED_FILES.iter().filter_map(|file| container.bundle.mount_at(file));
    mounts.filter_map(|mount| mount.source.parent()).find(|dir| dir.ends_with(&expected))
}

fn read(dir: &Path) -> Result<DockerNetwork> {
    tracing::debug!("probing Docker's settings in {}", dir.display());
    let parse = |name: &str| {
        let path = dir.join(name);
        let parse =
            || anyhow::Ok(serde_json::from_slice::<Value>(&files::read(&path, MAX_BYTES)?)?);
        parse().with_context(|| path.display().to_string())
    };
    let (host, settings) = (parse("hostconfig.json")?, parse("config.v2.json")?);
    let is_denied = host["NetworkMode"] == "none"
        || settings["Config"]["NetworkDisabled"] == true
        // `docker network disconnect` has taken its last network away.
        || settings["NetworkSettings"]["Networks"] == json!({});
    Ok(if is_denied { DockerNetwork::Denied } else { DockerNetwork::Connected })
}
