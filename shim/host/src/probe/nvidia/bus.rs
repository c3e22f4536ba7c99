//! What the PCI bus says about NVIDIA's GPUs, without the driver's help.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use gpushim_config::PciAddress;

use crate::log::PassOver;
use crate::system::files::{attribute, names_in};

const DEVICES: &str = "/sys/bus/pci/devices";

fn path(card: PciAddress, name: &str) -> PathBuf {
    format!("{DEVICES}/{card}/{name}").into()
}

/// Whether the card no longer answers, in which case its configuration space reads as all ones.
///
/// This takes none of the driver's locks, unlike the card's `information` file in `/proc`. It reads the
/// status register, because a virtual function's vendor ID is always all ones, and a hypervisor
/// answers for that of a card that it passes through.
pub fn is_silent(card: PciAddress) -> bool {
    const STATUS_REGISTER: u64 = 6;
    let (config, mut status) = (path(card, "config"), [0; 2]);
    let read =
        File::open(&config).and_then(|file| file.read_exact_at(&mut status, STATUS_REGISTER));
    read.pass_over(config.display()).is_some() && status == [0xff; 2]
}

/// Whether the kernel may power the card down while it is idle, as it does on a laptop.
pub fn may_sleep(card: PciAddress) -> bool {
    attribute(path(card, "power/control")).is_some_and(|control| control == "auto")
}

/// Reading the configuration space of a sleeping card would wake it, which is slow.
pub fn is_asleep(card: PciAddress) -> bool {
    let status = attribute(path(card, "power/runtime_status")).unwrap_or_default();
    ["suspending", "suspended", "resuming"].contains(&status.as_str())
}

pub fn has_driver(card: PciAddress) -> bool {
    path(card, "driver").exists()
}

/// An NVIDIA GPU that no driver is bound to. One with another driver does not count, as it serves a
/// virtual machine or a display. This looks at every PCI device.
pub fn unbound_gpu() -> Option<PciAddress> {
    names_in(DEVICES).iter().filter_map(|name| PciAddress::parse(name)).find(|card| {
        attribute(path(*card, "vendor")).is_some_and(|id| id == "0x10de")
            && attribute(path(*card, "class")).is_some_and(|class| class.starts_with("0x03"))
            && !has_driver(*card)
    })
}
