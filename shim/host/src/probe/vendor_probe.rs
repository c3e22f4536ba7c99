//! The trait that is implemented once for each GPU vendor, to probe its GPUs.

use anyhow::Result;
use gpushim_cdi::{ContainerEdits, DeviceNode};
use gpushim_config::Config;
use gpushim_core::facts::gpu::Inventory;
use gpushim_core::facts::preparation::Preparation;
use gpushim_core::request::Purpose;
use gpushim_core::request::{Asked, Companion};

use super::pending::Pending;

pub trait VendorProbe {
    /// Whether the driver's kernel module is loaded.
    fn is_loaded(&self) -> bool;

    /// Whether the host has a GPU whose driver is installed, but is loaded only on first use.
    fn awaits_driver(&self) -> bool;

    /// `None` for a driver that the kernel loads by itself.
    fn step_to_load_driver(&self) -> Option<Preparation>;

    /// The driver, and the GPUs that the caller can open.
    fn inventory(&self, config: &Config, purpose: Purpose, pending: &Pending) -> Result<Inventory>;

    /// The device nodes of all the host's GPUs. A caller that is confined to some GPUs can learn
    /// nothing else about the others.
    fn every_gpu_node(&self, config: &Config) -> Vec<DeviceNode>;

    /// What the host has for each companion, or `None` if this vendor has no such devices.
    fn companions(
        &self,
        asked: &[Asked<Companion>],
        config: &Config,
        pending: &Pending,
    ) -> Result<Option<Vec<ContainerEdits>>>;

    /// The control device nodes, such as `/dev/nvidiactl`, as they will be after the pending steps.
    /// A spec file from the vendor's toolkit is checked against these. Empty if the kernel keeps
    /// them up to date.
    fn lazy_control_nodes(&self, config: &Config, pending: &Pending) -> Result<Vec<DeviceNode>>;
}
