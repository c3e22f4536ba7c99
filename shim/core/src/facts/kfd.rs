//! Parsing the topology in which AMD's compute driver, KFD, describes each GPU.

use std::collections::HashMap;

use gpushim_config::PciAddress;

use crate::wire::inventory::GpuInfo;

/// Reads the `properties` file of the topology node with this number. Returns `None` for a node that
/// is a processor. The model is named after the GPU's architecture, and `drm` is left empty.
pub fn parse_properties(node_number: u32, text: &str) -> Option<GpuInfo> {
    let properties: HashMap<_, _> = text.lines().filter_map(|line| line.split_once(' ')).collect();
    // KFD writes 0 for a property that does not apply.
    let number = |name| properties.get(name)?.trim().parse::<u64>().ok().filter(|n| *n != 0);
    number("simd_count")?;
    let domain = number("domain").unwrap_or(0).try_into().ok()?;
    let pci = PciAddress::from_routing_id(domain, number("location_id").unwrap_or(0) as u16);
    let unique_id = number("unique_id");
    let target = number("gfx_target_version").unwrap_or(0);
    Some(GpuInfo {
        // This is ROCm's spelling. The partitions of one card can share a UUID.
        uuid: unique_id.map_or("GPU-XX".into(), |id| format!("GPU-{id:016x}")),
        pci,
        card: pci.first_function(),
        model: format!("AMD gfx{}{}{:x}", target / 10000, target / 100 % 100, target % 100),
        minor: number("drm_render_minor")?.try_into().ok()?,
        order: node_number,
        links: Vec::new(),
        links_to_switch: 0,
        // Using the XGMI hive's ID avoids reading KFD's link files: a host with 64 partitions has
        // 4,000 of them. The partitions of a card that is in no hive are still linked to each
        // other.
        domain: number("hive_id").or(unique_id),
        drm: Vec::new(),
        mig: None,
    })
}
