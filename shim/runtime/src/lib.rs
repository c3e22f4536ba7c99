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
mod record;
pub mod request;
pub mod specs;
mod state;
mod subprocess;

use anyhow::Result;
use gpushim_config::Config;

use crate::allocation::Allocation;
use crate::container::Container;
use crate::node::Inventory;
use crate::plan::{Inputs, Plan};
use crate::request::Request;
use crate::specs::SpecDevices;

/// What `container` should be given, or `None` if it asks for nothing.
pub fn resolve(container: &Container, config: &Config) -> Result<Option<Plan>> {
    let Some(request) = Request::read(container, config)? else { return Ok(None) };
    let specs = SpecDevices::load(&request.cdi, config)?;
    let inventory = Inventory::current(&request, &specs, container, config)?;
    let allocation = Allocation::of(container, &inventory)?;
    let inputs =
        Inputs { container, config, request: &request, specs: &specs, inventory: &inventory };
    plan::plan(&inputs, &allocation).map(Some)
}
