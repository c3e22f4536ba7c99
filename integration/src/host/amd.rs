//! Stands in for the sysfs entries and device nodes of the amdgpu module.

use anyhow::Result;

use super::dev::{RENDER_GROUP, group_device};
use super::sysfs::{drm_device, pci_device};
use crate::machines::{Machine, address};
use crate::shell::{link, write};

const KFD_TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// Returns KFD's `unique_id` for the card on `bus`.
pub fn unique_id(bus: u64) -> u64 {
    0x0abc_0000_0000_0000 | bus << 40
}

pub fn build(machine: &Machine) -> Result<()> {
    write(format!("{KFD_TOPOLOGY}/0/properties"), "cpu_cores_count 64\nsimd_count 0\n")?;
    for (gpu, number) in machine.amd_gpus.iter().zip(0..) {
        let properties = [
            ("simd_count", 416),
            ("gfx_target_version", 90010),
            ("location_id", gpu.bus << 8 | gpu.partition),
            ("domain", 0),
            ("drm_render_minor", 128 + number),
            ("hive_id", gpu.hive),
            ("unique_id", unique_id(gpu.bus)),
        ];
        let text = properties.map(|(name, value)| format!("{name} {value}\n")).concat();
        write(format!("{KFD_TOPOLOGY}/{}/properties", number + 1), text)?;
        let card = pci_device(&address(gpu.bus), &gpu.slot)?;
        link(&card, format!("/sys/bus/pci/drivers/amdgpu/{}", address(gpu.bus)))?;
        let partition = format!("/sys/devices/platform/amdgpu_xcp_{number}").into();
        drm_device(&if gpu.partition == 0 { card } else { partition }, number)?;
    }
    group_device("/dev/kfd", 121, 0, RENDER_GROUP)
}
