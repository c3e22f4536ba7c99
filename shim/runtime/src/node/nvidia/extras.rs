//! The nodes and files behind `NVIDIA_GDS` and the other companion variables.

use anyhow::{Context, Result};
use gpushim_cdi::{ContainerEdits, DeviceNode, Mount};
use gpushim_config::Config;

use super::{Nodes, PROC};
use crate::request::Extra;
use crate::sys::{attribute, names_in};

const IMEX: &str = "nvidia-caps-imex-channels";

/// Empty where the node has no such thing.
#[inline(never)]
pub fn read(extra: &Extra, nodes: &Nodes, config: &Config) -> Result<ContainerEdits> {
    let starting_with = |dir: &str, prefix: &str, driver: &str| -> Result<Vec<DeviceNode>> {
        let names =
            names_in(nodes.dir.join(dir)).into_iter().filter(|name| name.starts_with(prefix));
        names.map(|name| nodes.existing(&format!("{dir}{name}"), driver)).collect()
    };
    let channel = |id| {
        let node = nodes.existing(&format!("{IMEX}/channel{id}"), IMEX);
        node.with_context(|| format!("IMEX channel {id} must be made by the administrator"))
    };
    let device_nodes = match extra {
        Extra::Gds => starting_with("", "nvidia-fs", "nvidia-fs")?,
        Extra::Gdrcopy => starting_with("", "gdrdrv", "gdrdrv")?,
        Extra::Nvswitch => starting_with("", "nvidia-nvswitch", "nvidia-nvswitch")?,
        Extra::ImexChannels(None) => starting_with(&format!("{IMEX}/"), "channel", IMEX)?,
        Extra::ImexChannels(Some(ids)) => ids.iter().map(channel).collect::<Result<_>>()?,
        Extra::MigConfig => mig_capability(nodes, "config", 0o400)?,
        Extra::MigMonitor => mig_capability(nodes, "monitor", 0o444)?,
    };
    let mut mounts = Vec::new();
    if *extra == Extra::Gds && !device_nodes.is_empty() {
        // cuFile tells a file's storage by udev's database.
        let bind = |path: &str| Mount::bind(config.driver_root.join(&path[1..]), path, "ro");
        mounts.extend(["/run/udev", "/etc/cufile.json"].map(bind));
        mounts.retain(|mount| mount.host_path.exists());
    }
    Ok(ContainerEdits { device_nodes, mounts, ..ContainerEdits::default() })
}

fn mig_capability(nodes: &Nodes, name: &str, mode: u32) -> Result<Vec<DeviceNode>> {
    let path = format!("mig/{name}");
    capability_minor(&path).map(|minor| nodes.capability(&path, minor, mode)).into_iter().collect()
}

/// The minor of the capability at `path` in the driver's `capabilities` folder.
pub fn capability_minor(path: &str) -> Option<u32> {
    let text = attribute(format!("{PROC}/capabilities/{path}"))?;
    text.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:")?.trim().parse().ok())
}
