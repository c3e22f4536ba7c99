//! Checks the GPU driver and its device nodes.

use std::path::Path;

use gpushim::node::gpu::{Driver, Vendor};
use gpushim::node::nvidia::{self, Nodes, is_gpu_name};
use gpushim::sys::{attribute, names_in};
use gpushim_config::Config;

use super::finding::Finding;
use crate::logging::OkOrLog;

const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const REDISCOVER: &str = "nvidia-smi && sudo gpushimctl discover";

/// Returns the driver, if it works, and the findings.
pub fn check(config: &Config) -> (Option<Driver>, Vec<Finding>) {
    if nvidia::is_loaded()
        && let Some(fault) = missing_device_nodes(config)
    {
        return (None, vec![fault]);
    }
    match Vendor::of_node().read(config) {
        Ok((gpus, Some(driver))) => {
            let finding = match &driver.failure {
                Some(failure) => Finding::fault("driver", failure, REDISCOVER),
                None => Finding::ok(
                    "driver",
                    format!("{}, with {} GPUs that this user can open", driver.version, gpus.len()),
                ),
            };
            (Some(driver), vec![finding, Finding::ok("nodes", "every GPU has its device nodes")])
        }
        Ok((_, None)) => (None, vec![without_driver()]),
        Err(error) => {
            let finding = format!("{error:#}");
            let fix = if finding.contains("does not match") { "sudo reboot" } else { REDISCOVER };
            (None, vec![Finding::fault("driver", finding, fix)])
        }
    }
}

fn without_driver() -> Finding {
    match names_in(PCI_DEVICES).into_iter().find(|address| is_unbound_nvidia_gpu(address)) {
        Some(address) => Finding::fault(
            "driver",
            format!("no driver is loaded for the NVIDIA GPU at {address}"),
            "sudo modprobe nvidia",
        ),
        None => Finding::ok("driver", "this host has no GPU"),
    }
}

/// A GPU that is bound to another driver does not count: it serves a virtual machine or a display.
fn is_unbound_nvidia_gpu(address: &str) -> bool {
    let dir = Path::new(PCI_DEVICES).join(address);
    let is_nvidia = attribute(dir.join("vendor")).is_some_and(|id| id == "0x10de");
    is_nvidia
        && attribute(dir.join("class")).is_some_and(|class| class.starts_with("0x03"))
        && !dir.join("driver").exists()
}

fn missing_device_nodes(config: &Config) -> Option<Finding> {
    let nodes = Nodes::new(config);
    let present = || names_in(&nodes.dir).iter().filter(|name| is_gpu_name(name)).count();
    let expected = nvidia::slots().len();
    if present() < expected {
        // Discovery starts NVML, which creates missing device nodes, as the first container would.
        Vendor::Nvidia.read(config).ok_or_log("discover the GPUs");
    }
    let finding = match nodes.control() {
        Err(error) => format!("{error:#}"),
        Ok(_) if present() < expected => format!(
            "only {} of the {expected} GPUs have a device node in {}",
            present(),
            nodes.dir.display()
        ),
        Ok(_) => return None,
    };
    Some(Finding::fault("nodes", finding, "sudo nvidia-modprobe -u -c0 && sudo nvidia-smi"))
}
