//! Deciding what a container gets, and why. Nothing here reads or writes anything.

mod driver;
mod env;
mod gpus;
mod mps;
mod net;
pub mod pairing;
mod peers;
mod rdma;
mod specs;
pub mod visibility;

use std::path::PathBuf;

use anyhow::{Context, Result};
use gpushim_cdi::bundle::Env;
use gpushim_cdi::{ContainerEdits, DeviceNode, Mount};
use gpushim_config::{Config, Gpus, PciAddress};
use serde::{Deserialize, Serialize};

pub use self::driver::DriverMount;
pub use self::rdma::{obstacle as rdma_obstacle, usable as usable_rdma};
use self::visibility::Visibility;
use crate::allocation::job::Job;
use crate::allocation::numbering::labels;
use crate::allocation::pod::Pod;
use crate::allocation::{Allocation, GpuSet};
use crate::container::Container;
use crate::net::Attachment;
use crate::node::Inventory;
use crate::node::gpu::Vendor;
use crate::node::nvidia::UnreadFiles;
use crate::request::Request;
use crate::specs::SpecDevices;

pub struct Inputs<'a> {
    pub container: &'a Container,
    pub pod: Option<&'a Pod>,
    pub config: &'a Config,
    pub request: &'a Request,
    pub specs: &'a SpecDevices,
    pub inventory: &'a Inventory,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// The UUIDs of the own GPUs, those that the engine gave included.
    pub gpus: Vec<String>,
    pub peers: Vec<String>,
    pub rdma: Vec<String>,
    /// Everything that CDI can say. The fields below are what it cannot.
    pub edits: ContainerEdits,
    pub driver: Option<DriverMount<UnreadFiles>>,
    pub interfaces: Vec<Attachment>,
    pub memlock: Option<u64>,
    /// The `size` option for `/dev/shm`.
    pub shm_size: Option<String>,
    /// Set where the program must be kept from GPUs that the container can open.
    pub visibility: Option<Visibility>,
    /// Variables of the image that would overwrite each task's own.
    pub unset: Vec<&'static str>,
    /// The bundle calls the hook of NVIDIA's toolkit, whose work this plan does.
    pub drops_toolkit_hook: bool,
    pub decisions: Vec<Decision>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Decision {
    pub subject: String,
    pub reason: String,
    /// The container gets less than its user may expect.
    pub warning: bool,
}

impl Decision {
    pub(crate) fn warning(subject: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { subject: subject.into(), reason: reason.into(), warning: true }
    }
}

pub fn plan(inputs: &Inputs, allocation: &Allocation) -> Result<Plan> {
    let mut plan = Plan::default();
    specs::add(&mut plan, inputs);
    driver::drop_toolkit_hook(&mut plan, inputs.container);
    let (cards, several) = match is_step_with_gpus(inputs, allocation) {
        true => (add_for_every_task(&mut plan, inputs)?, true),
        false => add_gpus(&mut plan, inputs, allocation)?,
    };

    let (rdma, interfaces) = choose_paths(&mut plan, inputs, &cards)?;
    let by_variable = rdma::choose_by_variable(&mut plan, inputs)?;
    rdma::add(&mut plan, inputs, &[rdma.as_slice(), &by_variable].concat());
    env::steer_libraries(&mut plan, inputs, &rdma, &interfaces);
    net::add(&mut plan, interfaces);
    if !rdma.is_empty() {
        env::share_topology(&mut plan, inputs);
    }

    if inputs.request.mps.is_none() && (several || !rdma.is_empty()) {
        grow_shm(&mut plan, inputs.container);
    }
    Ok(plan)
}

/// A card that RDMA devices are chosen for, and what to call it.
type Card = (PciAddress, String);

/// Returns the own GPUs' cards, and whether the container has several GPUs with its peers.
fn add_gpus(
    plan: &mut Plan,
    inputs: &Inputs,
    allocation: &Allocation,
) -> Result<(Vec<Card>, bool)> {
    let own = gpus::add(plan, inputs, allocation)?;
    let peers = peers::add(plan, inputs, allocation, &own)?;
    let driver_alone =
        inputs.request.vendor_gpus.as_ref().filter(|asked| asked.value == Gpus::None);
    if let Some(asked) = driver_alone {
        driver::add(plan, inputs, &own).with_context(|| asked.to_string())?;
    } else if !own.is_empty() {
        driver::add(plan, inputs, &own)?;
    }
    mps::add(plan, inputs, !own.is_empty())?;
    visibility::hide_other_gpus(plan, inputs, &own, &peers)?;
    let all = &inputs.inventory.gpus;
    let labels = labels(all);
    let cards = own.iter().map(|gpu| (all[*gpu].facts.card, labels[*gpu].clone()));
    Ok((cards.collect(), own.len() + peers.len() > 1))
}

/// The first task may hold no GPU where the others do.
fn is_step_with_gpus(inputs: &Inputs, allocation: &Allocation) -> bool {
    let Inputs { container, request, inventory, .. } = *inputs;
    let declines =
        request.gpus.iter().chain(&request.vendor_gpus).any(|asked| asked.value == Gpus::None);
    let others_hold =
        Job::of(container).and_then(|job| job.count_on_node()).is_some_and(|count| count > 0);
    !inventory.every_node.is_empty() && !declines && (others_hold || !allocation.gpus.is_empty())
}

/// One container serves every task, and its variables overwrite each task's own. So it has every
/// node and no variable, and Slurm's cgroups and variables go on telling the tasks apart.
#[inline(never)]
fn add_for_every_task(plan: &mut Plan, inputs: &Inputs) -> Result<Vec<Card>> {
    let Inputs { container, request, inventory, .. } = *inputs;
    inventory.every_node.iter().for_each(|node| plan.give(node, container));
    plan.note("every GPU's node", "the step's tasks share this container, and Slurm confines each");
    if let Some(asked) = request.gpus.as_ref().filter(|asked| asked.value != Gpus::All) {
        plan.warn(
            asked.to_string(),
            "has no effect under Pyxis, where each task has the GPUs that Slurm gives it",
        );
    }
    for name in Vendor::ALL.map(Vendor::visible_devices) {
        if container.bundle.process.env.get(name).is_some() {
            plan.unset.push(name);
            plan.note(name, "left to each task");
        }
    }
    driver::add(plan, inputs, &GpuSet::new())?;
    mps::add(plan, inputs, true)?;
    Ok(gpus::driver(inventory)?.slots.iter().map(|slot| (*slot, slot.to_string())).collect())
}

/// The RDMA devices and the interfaces. They stand or fall together, as RoCE needs both.
fn choose_paths<'a>(
    plan: &mut Plan,
    inputs: &Inputs<'a>,
    cards: &[Card],
) -> Result<(Vec<rdma::Chosen<'a>>, Vec<net::Chosen>)> {
    let Some(asked) = inputs.request.rdma_or_default(inputs.config, !cards.is_empty()) else {
        return Ok((Vec::new(), net::choose(inputs, &[])?));
    };
    let both = match rdma::choose(inputs, &asked, cards) {
        // An interface that was asked for is not for "auto" to do without.
        Ok(devices) if inputs.request.net.is_some() => {
            return Ok((devices.clone(), net::choose(inputs, &devices)?));
        }
        Ok(devices) => net::choose(inputs, &devices).map(|interfaces| (devices, interfaces)),
        Err(error) => Err(error),
    };
    match both {
        Err(error) if asked.value == gpushim_config::Rdma::Auto => {
            plan.note("no RDMA", format!("{error:#}"));
            Ok((Vec::new(), net::choose_named(inputs)?))
        }
        both => both,
    }
}

/// NCCL passes data between processes through `/dev/shm`, and fails in the engines' 64 MB.
fn grow_shm(plan: &mut Plan, container: &Container) {
    const ENGINE_DEFAULTS: [&str; 3] = ["size=67108864", "size=65536k", "size=64m"];
    let is_default = |option: &String| ENGINE_DEFAULTS.contains(&&*option.to_ascii_lowercase());
    let shm = container.bundle.mount_at("/dev/shm").filter(|shm| shm.is_new_tmpfs());
    let size = shm.and_then(|shm| shm.options.iter().rfind(|option| option.starts_with("size=")));
    if size.is_some_and(is_default) {
        plan.shm_size = Some("50%".into());
        plan.note("/dev/shm", "may grow to half the memory, as NCCL needs more than 64 MB");
    }
}

impl Plan {
    pub fn changes_nothing(&self) -> bool {
        self.edits.is_empty()
            && self.driver.is_none()
            && self.interfaces.is_empty()
            && self.memlock.is_none()
            && self.shm_size.is_none()
            && !self.drops_toolkit_hook
    }

    fn note(&mut self, subject: impl Into<String>, reason: impl Into<String>) {
        let (subject, reason) = (subject.into(), reason.into());
        self.decisions.push(Decision { subject, reason, warning: false });
    }

    fn warn(&mut self, subject: impl Into<String>, reason: impl Into<String>) {
        self.decisions.push(Decision::warning(subject, reason));
    }

    /// Adds `node`, unless the engine or a spec has given it already.
    fn give(&mut self, node: &DeviceNode, container: &Container) {
        let given = container.was_given_in_place(node)
            || self.edits.device_nodes.iter().any(|added| {
                (added.major, added.minor, &added.path) == (node.major, node.minor, &node.path)
            });
        if given {
            return;
        }
        // A user namespace has no ID for the host's group, and the runtime would refuse it.
        let gid = node.gid.filter(|_| !container.remapped);
        self.edits.device_nodes.push(DeviceNode { gid, ..node.clone() });
        let groups = &mut self.edits.additional_gids;
        groups.extend(gid.filter(|gid| !groups.contains(gid)));
    }

    /// Adds `mount`, unless something is mounted there already.
    fn mount(&mut self, mount: &Mount, container: &Container) {
        if !self.destinations(container).any(|path| *path == mount.container_path) {
            self.edits.mounts.push(mount.clone());
        }
    }

    /// Every mount point after the edits so far.
    fn destinations<'a>(&'a self, container: &'a Container) -> impl Iterator<Item = &'a PathBuf> {
        let added = self.edits.mounts.iter().map(|mount| &mount.container_path);
        container.bundle.mounts.iter().map(|mount| &mount.destination).chain(added)
    }

    fn set_env(&mut self, name: &str, value: &str, reason: &str) {
        self.edits.env.push(format!("{name}={value}"));
        self.note(format!("{name}={value}"), reason);
    }

    /// A variable's value after the edits so far.
    fn env<'a>(&'a self, name: &str, container: &'a Container) -> Option<&'a str> {
        let added = Env::value_in(&self.edits.env, name);
        // What the container leaves unset, each task keeps from the job.
        let tasks = || {
            container
                .caller_env
                .get(name)
                .filter(|_| container.is_shared_by_tasks() && !name.ends_with("PATH"))
        };
        added.or_else(|| container.bundle.process.env.get(name)).or_else(tasks)
    }
}
