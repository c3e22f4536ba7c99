//! Noticing a failed GPU that NVML has not reported.

use std::path::Path;

use gpushim_config::PciAddress;
use gpushim_core::facts::gpu::Gpu;
use gpushim_core::wire::inventory::CachedDiscovery;

use super::{bus, procfs};
use crate::system::device_node::can_open;

/// Takes each GPU that has fallen off the bus out of `gpus`, which are those that the caller can open.
/// Returns why a GPU is missing, if one has failed.
pub fn remove_failed(gpus: &mut Vec<Gpu>, cached: &CachedDiscovery) -> Option<String> {
    let mut open: Vec<PciAddress> = gpus.iter().map(|gpu| gpu.info.pci).collect();
    open.dedup();
    let mut failure = cached.discovery.failure.clone();
    // A confined caller numbers only its own GPUs, so the loss of another does not concern it.
    if open.len() == cached.cards.len()
        && let Some(card) = cached.vanished.iter().find(|card| !bus::has_driver(**card))
    {
        failure = Some(format!(
            "the GPU at {card} has disappeared; reboot, or run `sudo gpushimctl discover` if it was \
             removed on purpose"
        ));
    }
    for card in open {
        let is_asleep = cached.may_sleep.contains(&card) && bus::is_asleep(card);
        if !is_asleep && bus::is_silent(card) {
            gpus.retain(|gpu| gpu.info.pci != card);
            failure = Some(format!("the GPU at {card} has fallen off the bus; reboot the host"));
        }
    }
    failure
}

/// Whether the bus, the module or the `latest` discovery shows that one of `counted` may have failed.
pub fn may_have_lost(counted: &[PciAddress], latest: Option<&CachedDiscovery>) -> bool {
    let listed = procfs::listed();
    let counted = if counted.is_empty() { &listed } else { counted };
    let is_lost = |card: &PciAddress| {
        !listed.contains(card) || (!bus::is_asleep(*card) && bus::is_silent(*card))
    };
    latest.is_some_and(|cached| cached.is_withdrawn || cached.discovery.failure.is_some())
        || counted.iter().any(is_lost)
}

/// NVML gives no error for a GPU that the driver cannot initialise, and just does not count it.
pub fn omitted(cards: &[PciAddress], found: &[PciAddress], dev_dir: &Path) -> Option<String> {
    let is_open = |card: PciAddress| {
        procfs::minor(card).is_some_and(|minor| can_open(&dev_dir.join(format!("nvidia{minor}"))))
    };
    let card = cards.iter().find(|card| !found.contains(card) && is_open(**card))?;
    Some(format!("NVML leaves out the GPU at {card}; see `dmesg` for the cause, and reset it"))
}

/// The cards of an earlier discovery that the module no longer lists, and that no other driver has.
pub fn vanished(earlier: &CachedDiscovery, listed: &[PciAddress]) -> Vec<PciAddress> {
    let mut known = [&earlier.fingerprint.listed[..], &earlier.vanished].concat();
    // A virtual machine's GPUs can come back at other addresses.
    if listed.len() >= known.len() {
        return Vec::new();
    }
    known.retain(|card| !listed.contains(card) && !bus::has_driver(*card));
    known
}
