//! Checks GPUDirect RDMA: whether an RDMA device can read and write GPU memory directly.

use std::path::Path;

use gpushim_config::PciAddress;
use gpushim_core::facts::rdma::Fabric;
use gpushim_host::probe::nvidia::procfs;
use gpushim_host::system::files::attribute;

use super::finding::{Finding, problems_or_ok};

const PEER_MEMORY_MODULES: [&str; 3] = ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"];

pub fn check(fabric: &Fabric, is_nvidia: bool) -> Vec<Finding> {
    let mut warnings = Vec::new();
    if is_nvidia && !has_peer_memory_module() && !has_dma_buf() {
        warnings.push(Finding::warning(
            "gpudirect",
            "RDMA cannot reach GPU memory, so data is copied through host memory",
            "sudo modprobe nvidia-peermem",
        ));
    }
    let mut gpus = fabric.gpu_paths.iter().filter_map(|gpu| gpu.address);
    if let Some(address) = gpus.find(iommu_translates) {
        warnings.push(Finding::warning(
            "gpudirect",
            format!("the IOMMU translates DMA addresses for the GPU at {address}"),
            "sudo sed -i 's/^GRUB_CMDLINE_LINUX=\"/&iommu=pt /' /etc/default/grub  \
             # then update GRUB, and reboot",
        ));
    }
    problems_or_ok(warnings, "gpudirect", "RDMA can reach GPU memory")
}

fn has_peer_memory_module() -> bool {
    PEER_MEMORY_MODULES.iter().any(|name| Path::new("/sys/module").join(name).exists())
}

/// NVIDIA's open kernel modules export GPU memory as a dma-buf, and need no peer memory module.
fn has_dma_buf() -> bool {
    attribute(format!("{}/version", procfs::DIR))
        .is_some_and(|banner| banner.contains("Open Kernel"))
}

fn iommu_translates(address: &PciAddress) -> bool {
    attribute(format!("/sys/bus/pci/devices/{address}/iommu_group/type"))
        .is_some_and(|kind| kind.starts_with("DMA"))
}
