//! The gpushim runtime. `resolve` gathers a container's request, the node's inventory, the CDI
//! specs and the caller's allocation, and `plan` decides from them, with no I/O, what to add.

pub mod allocation;
pub mod apply;
pub mod command;
pub mod container;
pub mod hook;
pub mod net;
pub mod node;
pub mod plan;
pub mod record;
pub mod request;
pub mod rootfs;
pub mod specs;
pub mod state;
pub mod subprocess;
pub mod sys;

use anyhow::Result;
use gpushim_config::Config;

use crate::allocation::Allocation;
use crate::allocation::pod::Pod;
use crate::container::Container;
use crate::node::Inventory;
use crate::node::nvidia::Nodes;
use crate::plan::{Inputs, Plan};
use crate::request::Request;
use crate::specs::SpecDevices;

/// What `container` should be given, or `None` if it asks for nothing.
pub fn resolve(container: &Container, config: &Config) -> Result<Option<Plan>> {
    let Some(mut request) = Request::read(container, config)? else { return Ok(None) };
    let pod = Pod::of(container, config)?;
    if let Some(pod) = &pod {
        request = pod.admit(request, container, config)?;
    }
    // Left in place, the toolkit's hook would give what has just been withheld.
    if !request.asks(container, config) && !container.calls_toolkit_hook() {
        return Ok(None);
    }
    let specs = SpecDevices::load(&request, config)?;
    let read_node = || Inventory::current(&request, &specs, container, config);
    let mut inventory = read_node()?;
    // A pod with no claim to a GPU must not undo an operator's unloading of the driver.
    if inventory.lacks_nvidia_driver && pod.as_ref().is_none_or(Pod::may_have_gpus) {
        Nodes::new(config).load_driver();
        inventory = read_node()?;
    }
    let allocation = Allocation::of(container, pod.as_ref(), &inventory)?;
    let inputs = Inputs {
        container,
        pod: pod.as_ref(),
        config,
        request: &request,
        specs: &specs,
        inventory: &inventory,
    };
    plan::plan(&inputs, &allocation).map(Some)
}
