//! What NVIDIA's kernel module says about itself in `/proc/driver/nvidia`.

use std::path::Path;

use gpushim_config::PciAddress;
use gpushim_core::vendor::cuda_compat;

use crate::system::files::{attribute, names_in};

pub const DIR: &str = "/proc/driver/nvidia";

pub fn is_loaded() -> bool {
    Path::new(DIR).join("version").exists()
}

/// The loaded module's version, such as `570.124.06`.
pub fn version() -> Option<String> {
    let banner = attribute(format!("{DIR}/version"))?;
    let mut words = banner.lines().next()?.split_whitespace();
    words.find(|word| cuda_compat::numbers(word).len() > 1).map(String::from)
}

/// Every GPU that the module lists, in PCI order.
pub fn listed() -> Vec<PciAddress> {
    let names = names_in(format!("{DIR}/gpus"));
    let mut cards: Vec<_> = names.iter().filter_map(|name| PciAddress::parse(name)).collect();
    cards.sort();
    cards
}

/// The listed GPUs, without those that the module option `NVreg_ExcludedGpus` keeps from everyone.
pub fn cards() -> Vec<PciAddress> {
    let is_excluded = |card| information(card, "GPU Excluded").is_some_and(|value| value == "Yes");
    listed().into_iter().filter(|card| !is_excluded(*card)).collect()
}

pub fn minor(card: PciAddress) -> Option<u32> {
    information(card, "Device Minor")?.parse().ok()
}

/// Reading this file enters the driver and can wait for its locks, so only a discovery does it.
fn information(card: PciAddress, key: &str) -> Option<String> {
    let text = attribute(format!("{DIR}/gpus/{card}/information"))?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim().into()))
}

/// Whether the module drives an NVSwitch of this host.
pub fn has_nvswitch() -> bool {
    !names_in("/proc/driver/nvidia-nvswitch/devices").is_empty()
}

/// The minor of the `nvidia-caps` device node for `path`, which is relative to `capabilities/`.
pub fn capability_minor(path: &str) -> Option<u32> {
    let text = attribute(format!("{DIR}/capabilities/{path}"))?;
    text.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:")?.trim().parse().ok())
}
