//! Checks the NVSwitch fabric, and the GPUs' links to it.

use gpushim_config::words;
use gpushim_core::facts::gpu::Inventory;
use gpushim_core::facts::numbering::labels;

use super::finding::Finding;

/// Returns `None` for a host with no NVSwitch.
pub fn check(inventory: &Inventory) -> Option<Finding> {
    if let Some(fault) = &inventory.driver.as_ref()?.fabric_fault {
        return Some(Finding::fault(
            "nvlink",
            fault,
            "sudo systemctl restart nvidia-fabricmanager",
        ));
    }
    let (gpus, labels) = (&inventory.gpus, labels(&inventory.gpus));
    let down = inventory.with_links_down().map(|(gpu, usual)| {
        format!("GPU {} has {} of {usual}", labels[gpu], gpus[gpu].info.links_to_switch)
    });
    let down = words::join(down, ", ");
    if !down.is_empty() {
        let finding = format!("NVLinks are down: {down}");
        return Some(Finding::warning("nvlink", finding, "nvidia-smi nvlink --status"));
    }
    let linked = gpus.iter().filter(|gpu| gpu.info.links_to_switch > 0).count();
    (linked > 0).then(|| Finding::ok("nvlink", format!("{linked} GPUs are linked by NVSwitch")))
}
