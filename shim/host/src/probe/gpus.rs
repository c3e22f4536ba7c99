//! Choosing the probe for a vendor's GPUs.

use anyhow::Result;
use gpushim_config::Config;
use gpushim_core::facts::gpu::Inventory;
use gpushim_core::request::Purpose;
use gpushim_core::vendor::Vendor;

use super::amd::Amd;
use super::nvidia::Nvidia;
use super::pending::Pending;
use super::vendor_probe::VendorProbe;

pub fn probe_of(vendor: Vendor) -> &'static dyn VendorProbe {
    match vendor {
        Vendor::Nvidia => &Nvidia,
        Vendor::Amd => &Amd,
    }
}

/// The vendor whose GPUs a request means on this host when it names none.
pub fn default_vendor() -> Vendor {
    Vendor::default_for_host(|vendor| {
        probe_of(vendor).is_loaded() || probe_of(vendor).awaits_driver()
    })
}

/// The inventory as the start of a container with peers would find it, for commands that only report.
pub fn inventory(vendor: Vendor, config: &Config) -> Result<Inventory> {
    probe_of(vendor).inventory(config, Purpose::Links, &Pending::default())
}
