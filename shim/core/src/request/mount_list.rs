//! Requests that are made by mounting `/dev/null` on a device's name. An image cannot make these.

use std::path::Path;

use anyhow::{Context, Result};
use gpushim_cdi::QualifiedName;

use super::asked::Asked;
use crate::container::Container;

/// NVIDIA's device plugin also sets `NVIDIA_VISIBLE_DEVICES` to this path.
pub const DIR: &str = "/var/run/nvidia-container-devices";

#[derive(Default)]
pub struct MountList<'a> {
    pub gpus: Vec<&'a str>,
    pub cdi: Vec<QualifiedName>,
    pub imex_channels: Vec<Asked<u32>>,
}

impl<'a> MountList<'a> {
    pub fn read(container: &'a Container) -> Result<Self> {
        let mut list = Self::default();
        for mount in &container.bundle.mounts {
            let name = mount.destination.strip_prefix(DIR).ok().and_then(Path::to_str);
            let Some(name) = name.filter(|name| !name.is_empty()) else { continue };
            if mount.source != Path::new("/dev/null") {
                continue;
            }
            let origin = format!("{DIR}/{name}");
            if let Some(channel) = name.strip_prefix("imex/") {
                let value = channel.parse().ok();
                let value = value.with_context(|| format!("{origin}: use a channel's number"))?;
                list.imex_channels.push(Asked { value, origin });
            } else if let Some(name) = name.strip_prefix("cdi/") {
                list.cdi.push(cdi_name(name).context(origin)?);
            } else {
                list.gpus.push(name);
            }
        }
        Ok(list)
    }

    pub fn names_devices(&self) -> bool {
        !self.gpus.is_empty() || !self.cdi.is_empty()
    }
}

/// The path is `vendor/class=device` or `vendor/class/device`.
fn cdi_name(path: &str) -> Result<QualifiedName> {
    match path.splitn(3, '/').collect::<Vec<_>>()[..] {
        [vendor, class, device] => format!("{vendor}/{class}={device}").parse(),
        _ => path.parse(),
    }
}
