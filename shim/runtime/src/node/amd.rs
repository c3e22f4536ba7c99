//! AMD's GPUs, from the topology that KFD shows in sysfs.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use gpushim_config::PciAddress;

use super::gpu::{Driver, Gpu, GpuFacts};
use super::{drm_nodes, group_node};
use crate::sys::{attribute, can_open, names_in};

const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";

pub fn is_loaded() -> bool {
    Path::new(NODES).exists()
}

#[inline(never)]
pub(super) fn current() -> Result<(Vec<Gpu>, Option<Driver>)> {
    if !is_loaded() {
        return Ok((Vec::new(), None));
    }
    let mut listed: Vec<_> = names_in(NODES).iter().filter_map(|name| read_facts(name)).collect();
    listed.sort_by_key(|facts| (facts.pci, facts.order));
    // KFD hides a GPU that the caller's cgroup denies, and the PCI bus does not.
    let on_bus = names_in("/sys/bus/pci/drivers/amdgpu");
    let on_bus = on_bus.iter().filter_map(|name| PciAddress::parse(name));
    let cards = on_bus.chain(listed.iter().map(|facts| facts.pci));
    let slots: BTreeSet<_> = cards.map(PciAddress::first_function).collect();

    let dev = Path::new("/dev");
    let gpus = listed.into_iter().filter_map(|facts| {
        let name = format!("dri/renderD{}", facts.minor);
        let node = group_node(dev, &name).ok().filter(|node| can_open(&node.path))?;
        let display = drm_nodes(dev, &facts);
        Some(Gpu { facts, node, caps: Vec::new(), display })
    });
    let driver = Driver {
        version: attribute("/sys/module/amdgpu/version").unwrap_or("amdgpu".into()),
        control_nodes: vec![group_node(dev, "kfd").context("ROCm needs it; reload amdgpu")?],
        slots: slots.into_iter().collect(),
        ..Driver::default()
    };
    Ok((gpus.collect(), Some(driver)))
}

/// `None` for a processor's node.
fn read_facts(node: &str) -> Option<GpuFacts> {
    let text = attribute(Path::new(NODES).join(node).join("properties"))?;
    let properties: HashMap<_, _> = text.lines().filter_map(|line| line.split_once(' ')).collect();
    let number = |name| properties.get(name)?.trim().parse::<u64>().ok().filter(|n| *n != 0);
    number("simd_count")?;
    let minor = number("drm_render_minor")?.try_into().ok()?;
    let domain = number("domain").unwrap_or(0).try_into().ok()?;
    let pci = PciAddress::from_routing_id(domain, number("location_id").unwrap_or(0) as u16);
    let card = pci.first_function();
    let id = number("unique_id");
    let target = number("gfx_target_version").unwrap_or(0);
    let render = format!("renderD{minor}");
    let mut drm = names_in(format!("/sys/class/drm/{render}/device/drm"));
    drm.retain(|name| *name != render);
    Some(GpuFacts {
        // As ROCm spells it. The partitions of a card can share one.
        uuid: id.map_or("GPU-XX".into(), |id| format!("GPU-{id:016x}")),
        pci,
        card,
        model: attribute(format!("/sys/bus/pci/devices/{card}/product_name"))
            .filter(|name| !name.is_empty())
            .unwrap_or(format!(
                "AMD gfx{}{}{:x}",
                target / 10000,
                target / 100 % 100,
                target % 100
            )),
        minor,
        order: node.parse().ok()?,
        links: Vec::new(),
        links_to_switch: 0,
        // One number says what 4,000 link files would, on a node of 64 partitions. Those of a card
        // that is in no hive are still joined to each other.
        domain: number("hive_id").or(id),
        drm,
        mig: None,
    })
}
