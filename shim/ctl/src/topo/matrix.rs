//! The distance between every two devices, in the notation of `nvidia-smi topo -m`.

use anyhow::Result;
use gpushim_core::facts::pci::Closeness;
use gpushim_core::vendor::Vendor;

use super::device::Device;
use crate::output;

const LEGEND: &str = "
  NV#   joined by # NVLinks      XGMI  in one XGMI hive
  PIX   one PCIe switch          PXB   several PCIe switches     PHB   a host bridge
  NODE  within a NUMA node       SYS   across NUMA nodes";

pub fn distances(devices: &[Device], vendor: Vendor) -> Vec<Vec<String>> {
    let row = |from: &Device| devices.iter().map(|to| distance(from, to, vendor)).collect();
    devices.iter().map(row).collect()
}

pub fn print(devices: &[Device], distances: Vec<Vec<String>>) -> Result<()> {
    let mut header = vec![String::new()];
    header.extend(devices.iter().map(|device| device.name.clone()));
    let mut rows = vec![header];
    for (device, mut row) in devices.iter().zip(distances) {
        row.insert(0, device.name.clone());
        rows.push(row);
    }
    output::grid(&rows)?;
    output::text(LEGEND)
}

fn distance(from: &Device, to: &Device, vendor: Vendor) -> String {
    if from.name == to.name {
        return "X".into();
    }
    if let (Some(a), Some(b)) = (from.gpu, to.gpu)
        && a.is_linked_to(b)
    {
        let direct = a.links.iter().filter(|end| **end == b.pci).count();
        return match vendor {
            Vendor::Nvidia => format!("NV{}", direct + a.links_to_switch.min(b.links_to_switch)),
            Vendor::Amd => "XGMI".into(),
        };
    }
    let depth = from.path.bridges.len().max(to.path.bridges.len());
    match from.path.closeness(&to.path) {
        Closeness::Switch(shared) if depth <= shared + 1 => "PIX",
        Closeness::Switch(_) => "PXB",
        Closeness::HostBridge => "PHB",
        Closeness::NumaNode => "NODE",
        Closeness::System => "SYS",
    }
    .into()
}
