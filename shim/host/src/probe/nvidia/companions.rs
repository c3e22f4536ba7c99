//! The device nodes and files behind `NVIDIA_GDS` and the other companion variables.

use anyhow::{Context, Result};
use gpushim_cdi::{ContainerEdits, DeviceNode, Mount};
use gpushim_config::Config;
use gpushim_core::request::Companion;

use super::device_nodes::DeviceNodes;
use super::driver_root;
use super::procfs::capability_minor;
use crate::system::files::names_in;
use crate::system::trust;

/// The name of both the IMEX channels' directory and their driver.
const IMEX: &str = "nvidia-caps-imex-channels";

/// The result is empty if the host has no such device.
pub fn read(companion: &Companion, nodes: &DeviceNodes, config: &Config) -> Result<ContainerEdits> {
    let starting_with = |dir: &str, prefix: &str, driver| -> Result<Vec<DeviceNode>> {
        let names =
            names_in(nodes.dir.join(dir)).into_iter().filter(|name| name.starts_with(prefix));
        names.map(|name| nodes.existing(&format!("{dir}{name}"), driver)).collect()
    };
    let of_driver = |driver| starting_with("", driver, driver);
    let channel = |id| {
        let node = nodes.existing(&format!("{IMEX}/channel{id}"), IMEX);
        node.with_context(|| format!("IMEX channel {id} must be made by the administrator"))
    };
    let device_nodes = match companion {
        Companion::Gds => of_driver("nvidia-fs")?,
        Companion::Gdrcopy => of_driver("gdrdrv")?,
        Companion::Nvswitch => of_driver("nvidia-nvswitch")?,
        Companion::ImexChannels(None) => starting_with(&format!("{IMEX}/"), "channel", IMEX)?,
        Companion::ImexChannels(Some(ids)) => ids.iter().map(channel).collect::<Result<_>>()?,
        Companion::MigConfig => capability(nodes, "mig/config", 0o400)?,
        Companion::MigMonitor => capability(nodes, "mig/monitor", 0o444)?,
    };
    let mut mounts = Vec::new();
    if *companion == Companion::Gds && !device_nodes.is_empty() {
        // cuFile looks in udev's database to learn what kind of storage a file is on.
        let root = driver_root::of(config);
        let bind = |path: &str| Mount::bind(root.join(&path[1..]), path, "ro");
        mounts.extend(["/run/udev", "/etc/cufile.json"].map(bind));
        mounts.retain(|mount| mount.host_path.exists());
        for mount in &mounts {
            trust::check(&mount.host_path)?;
        }
    }
    Ok(ContainerEdits { device_nodes, mounts, ..ContainerEdits::default() })
}

fn capability(nodes: &DeviceNodes, path: &str, mode: u32) -> Result<Vec<DeviceNode>> {
    match capability_minor(path) {
        Some(minor) => Ok(vec![nodes.capability(path, minor, mode)?]),
        None => Ok(Vec::new()),
    }
}
