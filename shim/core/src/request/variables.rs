//! The variables in a container's environment that the vendors' toolkits take as a request.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::QualifiedName;
use gpushim_config::{Gpus, words};

use super::asked::{Asked, origin};
use crate::container::Container;
use crate::vendor::{MELLANOX_VARIABLE, Vendor};

/// A device plugin can list devices as mounts in this directory, because a pod can forge a variable
/// but not such a mount. The variable's value is then this path.
const MOUNT_LIST_DIR: &str = "/var/run/nvidia-container-devices";

/// Device nodes that one of NVIDIA's other variables, such as `NVIDIA_GDS`, adds to a GPU request.
#[derive(Clone, Debug, PartialEq)]
pub enum Companion {
    Gds,
    Gdrcopy,
    Nvswitch,
    /// `None` means every channel.
    ImexChannels(Option<Vec<u32>>),
    MigConfig,
    MigMonitor,
}

impl Companion {
    /// Whether it gives access to GPUs other than the container's.
    pub fn reaches_every_gpu(&self) -> bool {
        matches!(self, Self::MigConfig | Self::MigMonitor)
    }
}

/// A request for RDMA devices in a vendor's variable. It brings device nodes and a memlock limit, but
/// no interface and no variable.
#[derive(Clone, Debug, PartialEq)]
pub enum VendorRdma {
    All,
    AllMellanox,
    /// Device names, or indices among the Mellanox devices.
    Mellanox(Vec<String>),
}

/// The contents of `NVIDIA_VISIBLE_DEVICES` or another vendor's equivalent.
pub struct VisibleDevices {
    pub vendor: Vendor,
    pub gpus: Option<Asked<Gpus>>,
    pub cdi: Vec<QualifiedName>,
}

pub fn asks_for_gpus_of(vendor: Vendor, container: &Container) -> Result<bool> {
    Ok(read_request_variable(vendor, container)?.is_some())
}

pub fn visible_devices(container: &Container) -> Result<Option<VisibleDevices>> {
    let mut found: Option<(Vendor, Asked<Vec<&str>>)> = None;
    for vendor in Vendor::all() {
        let Some(asked) = read_request_variable(vendor, container)? else { continue };
        if let Some((_, first)) = found {
            bail!(
                "{first} and {asked}: a container gets one vendor's GPUs; set the other to \"void\""
            );
        }
        found = Some((vendor, asked));
    }
    let Some((vendor, Asked { value: mut words, origin })) = found else { return Ok(None) };
    if words == [MOUNT_LIST_DIR] {
        words = listed_as_mounts(container).filter(|name| !name.starts_with("imex/")).collect();
        ensure!(!words.is_empty(), "{origin}: no device is mounted there; name the GPUs instead");
    }
    let (cdi, plain): (Vec<_>, Vec<_>) = words.into_iter().partition(|word| word.contains('='));
    let mut gpus = None;
    if !plain.is_empty() {
        let value = plain.join(",").parse().with_context(|| origin.clone())?;
        gpus = Some(Asked { value, origin: origin.clone() });
    }
    let cdi = cdi.into_iter().map(str::parse).collect::<Result<_>>().context(origin)?;
    Ok(Some(VisibleDevices { vendor, gpus, cdi }))
}

pub fn companions(container: &Container) -> Result<Vec<Asked<Companion>>> {
    let mut companions = Vec::new();
    for (name, on, value) in [
        ("NVIDIA_GDS", "enabled", Companion::Gds),
        ("NVIDIA_GDRCOPY", "enabled", Companion::Gdrcopy),
        ("NVIDIA_NVSWITCH", "enabled", Companion::Nvswitch),
        ("NVIDIA_MIG_CONFIG_DEVICES", "all", Companion::MigConfig),
        ("NVIDIA_MIG_MONITOR_DEVICES", "all", Companion::MigMonitor),
    ] {
        if let Some(origin) = read_switch(container, name, on)? {
            companions.push(Asked { value, origin });
        }
    }
    if let Some(Asked { value, origin }) = read_unless_off(container, "NVIDIA_IMEX_CHANNELS")? {
        let mut channels = None;
        if !is_one_of(&value, &["all"]) {
            let Ok(ids) = value.iter().map(|id| id.parse()).collect() else {
                bail!("{origin}: use \"all\", or channel numbers");
            };
            channels = Some(ids);
        }
        companions.push(Asked { value: Companion::ImexChannels(channels), origin });
    }
    for name in listed_as_mounts(container) {
        if let Some(Ok(id)) = name.strip_prefix("imex/").map(str::parse) {
            let origin = format!("{MOUNT_LIST_DIR}/imex/{id}");
            companions.push(Asked { value: Companion::ImexChannels(Some(vec![id])), origin });
        }
    }
    Ok(companions)
}

/// Like the other companion variables, `NVIDIA_MOFED` counts only together with a request for GPUs.
pub fn rdma(container: &Container, wants_gpus: bool) -> Result<Option<Asked<VendorRdma>>> {
    if let Some(Asked { value, origin }) = read_unless_off(container, MELLANOX_VARIABLE)? {
        let value = if is_one_of(&value, &["all"]) {
            VendorRdma::AllMellanox
        } else {
            VendorRdma::Mellanox(value.into_iter().map(String::from).collect())
        };
        return Ok(Some(Asked { value, origin }));
    }
    if !wants_gpus {
        return Ok(None);
    }
    let mofed = read_switch(container, "NVIDIA_MOFED", "enabled")?;
    Ok(mofed.map(|origin| Asked { value: VendorRdma::All, origin }))
}

fn listed_as_mounts(container: &Container) -> impl Iterator<Item = &str> {
    let mounts =
        container.bundle.mounts.iter().filter(|mount| mount.source == Path::new("/dev/null"));
    mounts.filter_map(|mount| mount.destination.strip_prefix(MOUNT_LIST_DIR).ok()?.to_str())
}

fn read_request_variable(
    vendor: Vendor,
    container: &Container,
) -> Result<Option<Asked<Vec<&str>>>> {
    let table = vendor.table();
    if table.none_asks_for_driver {
        read(container, table.request_variable)
    } else {
        read_unless_off(container, table.request_variable)
    }
}

/// The words of a variable, or `None` if it is unset, is empty or includes `void`.
fn read<'a>(container: &'a Container, name: &str) -> Result<Option<Asked<Vec<&'a str>>>> {
    let Some(text) = container.env(name) else { return Ok(None) };
    let origin = origin(name, text);
    let value = words::split(text).with_context(|| origin.clone())?;
    let asks = !value.is_empty() && !value.iter().any(|word| word.eq_ignore_ascii_case("void"));
    Ok(asks.then_some(Asked { value, origin }))
}

/// The same as `read`, except that `none`, `disabled` and `false` also give `None`.
fn read_unless_off<'a>(
    container: &'a Container,
    name: &str,
) -> Result<Option<Asked<Vec<&'a str>>>> {
    let asked = read(container, name)?;
    Ok(asked.filter(|asked| !is_one_of(&asked.value, &["none", "disabled", "false"])))
}

/// Returns the origin of a variable that is set to `on`, and fails for a value that it does not know.
fn read_switch(container: &Container, name: &str, on: &str) -> Result<Option<String>> {
    let Some(asked) = read_unless_off(container, name)? else { return Ok(None) };
    ensure!(is_one_of(&asked.value, &[on]), "{asked}: unknown value; use \"{on}\", or unset it");
    Ok(Some(asked.origin))
}

fn is_one_of(words: &[&str], keywords: &[&str]) -> bool {
    words.iter().all(|word| keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)))
}
