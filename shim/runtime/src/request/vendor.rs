//! The vendors' variables in the container's environment.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::QualifiedName;
use gpushim_config::{Gpus, words};

use super::{Asked, origin};
use crate::container::Container;
use crate::node::gpu::Vendor;

/// As a value, it says that the list is the names of the mounts in this folder.
const LIST_AS_MOUNTS: &str = "/var/run/nvidia-container-devices";

/// Something that one of NVIDIA's companion variables adds to the driver.
#[derive(Clone, Debug, PartialEq)]
pub enum Extra {
    Gds,
    Gdrcopy,
    Nvswitch,
    /// `None` is all of them.
    ImexChannels(Option<Vec<u32>>),
    MigConfig,
    MigMonitor,
}

/// RDMA devices as a vendor's variable asks for them: nodes and memlock, and nothing more.
#[derive(Clone, Debug, PartialEq)]
pub enum VendorRdma {
    All,
    AllMellanox,
    /// Names, or indices among the Mellanox devices.
    Mellanox(Vec<String>),
}

pub(super) struct VisibleDevices {
    pub vendor: Vendor,
    pub gpus: Option<Asked<Gpus>>,
    pub cdi: Vec<QualifiedName>,
}

fn variable_of(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Nvidia => "NVIDIA_VISIBLE_DEVICES",
        Vendor::Amd => "AMD_VISIBLE_DEVICES",
    }
}

pub fn asks_for_nvidia(container: &Container) -> Result<bool> {
    Ok(read(container, variable_of(Vendor::Nvidia))?.is_some())
}

pub fn is_vendor_variable(name: &str) -> bool {
    name.starts_with("NVIDIA_")
        || ["AMD_VISIBLE_DEVICES", "MELLANOX_VISIBLE_DEVICES"].contains(&name)
}

/// What a device plugin has listed as mounts, so that a pod's variables need not be trusted.
fn listed_as_mounts(container: &Container) -> impl Iterator<Item = &str> {
    let mounts =
        container.bundle.mounts.iter().filter(|mount| mount.source == Path::new("/dev/null"));
    mounts.filter_map(|mount| mount.destination.strip_prefix(LIST_AS_MOUNTS).ok()?.to_str())
}

/// A variable's words, unless it is unset or empty, or one of them is `void`.
fn read<'a>(container: &'a Container, name: &str) -> Result<Option<Asked<Vec<&'a str>>>> {
    let Some(text) = container.bundle.process.env.get(name) else { return Ok(None) };
    let origin = origin(name, text);
    let value = words::split(text).with_context(|| origin.clone())?;
    let asks = !value.is_empty() && !value.iter().any(|word| word.eq_ignore_ascii_case("void"));
    Ok(asks.then_some(Asked { value, origin }))
}

/// As `read`, for a variable that can also be switched off.
fn read_unless_off<'a>(
    container: &'a Container,
    name: &str,
) -> Result<Option<Asked<Vec<&'a str>>>> {
    Ok(read(container, name)?
        .filter(|asked| !is_one_of(&asked.value, &["none", "disabled", "false"])))
}

fn is_one_of(words: &[&str], keywords: &[&str]) -> bool {
    words.iter().all(|word| keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)))
}

pub(super) fn visible_devices(container: &Container) -> Result<Option<VisibleDevices>> {
    let nvidia = read(container, variable_of(Vendor::Nvidia))?;
    let amd = read_unless_off(container, variable_of(Vendor::Amd))?;
    let (vendor, Asked { value: mut words, origin }) = match (nvidia, amd) {
        (Some(nvidia), Some(amd)) => {
            bail!(
                "{nvidia} and {amd}: a container gets one vendor's GPUs; set the other to \"void\""
            )
        }
        (Some(asked), None) => (Vendor::Nvidia, asked),
        (None, Some(asked)) => (Vendor::Amd, asked),
        (None, None) => return Ok(None),
    };
    if words == [LIST_AS_MOUNTS] {
        words = listed_as_mounts(container).filter(|name| !name.starts_with("imex/")).collect();
        ensure!(!words.is_empty(), "{origin}: no device is mounted there; name the GPUs instead");
    }
    let parse = || -> Result<_> {
        let (cdi, plain): (Vec<_>, Vec<_>) = words.into_iter().partition(|word| word.contains('='));
        let gpus = (!plain.is_empty()).then(|| plain.join(",").parse()).transpose()?;
        Ok(Some(VisibleDevices {
            vendor,
            gpus: gpus.map(|value| Asked { value, origin: origin.clone() }),
            cdi: cdi.into_iter().map(str::parse).collect::<Result<_>>()?,
        }))
    };
    parse().with_context(|| origin.clone())
}

/// The origin of a switch, if it is on.
fn switch(container: &Container, name: &str, on: &str) -> Result<Option<String>> {
    let Some(asked) = read_unless_off(container, name)? else { return Ok(None) };
    ensure!(is_one_of(&asked.value, &[on]), "{asked}: unknown value; use \"{on}\", or unset it");
    Ok(Some(asked.origin))
}

pub(super) fn extras(container: &Container) -> Result<Vec<Asked<Extra>>> {
    let mut extras = Vec::new();
    for (name, on, value) in [
        ("NVIDIA_GDS", "enabled", Extra::Gds),
        ("NVIDIA_GDRCOPY", "enabled", Extra::Gdrcopy),
        ("NVIDIA_NVSWITCH", "enabled", Extra::Nvswitch),
        ("NVIDIA_MIG_CONFIG_DEVICES", "all", Extra::MigConfig),
        ("NVIDIA_MIG_MONITOR_DEVICES", "all", Extra::MigMonitor),
    ] {
        let Some(origin) = switch(container, name, on)? else { continue };
        ensure!(
            !matches!(value, Extra::MigConfig | Extra::MigMonitor) || container.is_admin(),
            "{origin}: it reaches every MIG device of the node, so the container needs CAP_SYS_ADMIN"
        );
        extras.push(Asked { value, origin });
    }
    if let Some(Asked { value, origin }) = read_unless_off(container, "NVIDIA_IMEX_CHANNELS")? {
        let ids =
            (!is_one_of(&value, &["all"])).then(|| value.iter().map(|id| id.parse()).collect());
        let ids = ids
            .transpose()
            .ok()
            .with_context(|| format!("{origin}: use \"all\", or channel numbers"))?;
        extras.push(Asked { value: Extra::ImexChannels(ids), origin });
    }
    for id in
        listed_as_mounts(container).filter_map(|name| name.strip_prefix("imex/")?.parse().ok())
    {
        let origin = format!("{LIST_AS_MOUNTS}/imex/{id}");
        extras.push(Asked { value: Extra::ImexChannels(Some(vec![id])), origin });
    }
    Ok(extras)
}

/// `NVIDIA_MOFED` counts only beside a request for GPUs, as the other companions do.
pub(super) fn rdma(container: &Container, wants_gpus: bool) -> Result<Option<Asked<VendorRdma>>> {
    if let Some(Asked { value, origin }) = read_unless_off(container, "MELLANOX_VISIBLE_DEVICES")? {
        let value = match is_one_of(&value, &["all"]) {
            true => VendorRdma::AllMellanox,
            false => VendorRdma::Mellanox(value.into_iter().map(String::from).collect()),
        };
        return Ok(Some(Asked { value, origin }));
    }
    let mofed = if wants_gpus { switch(container, "NVIDIA_MOFED", "enabled")? } else { None };
    Ok(mofed.map(|origin| Asked { value: VendorRdma::All, origin }))
}
