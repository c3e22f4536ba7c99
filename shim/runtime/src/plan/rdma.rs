//! The container's RDMA devices.

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::bundle::view::Rlimit;
use gpushim_config::{Config, Rdma, words};
use nix::sys::resource::RLIM_INFINITY;

use super::pairing::pair;
use super::{Card, Inputs, Plan};
use crate::node::network::Namespace;
use crate::node::rdma::{Fabric, LinkLayer, RdmaDevice};
use crate::request::{Asked, VendorRdma};

#[derive(Clone)]
pub(super) struct Chosen<'a> {
    pub device: &'a RdmaDevice,
    reason: String,
}

/// Why `device` cannot be given, if it cannot.
pub fn obstacle(device: &RdmaDevice, config: &Config) -> Option<String> {
    if !config.rdma.includes(&device.name) {
        Some(format!("is not on offer (see [rdma] devices in {})", config.path.display()))
    } else if device.link_layer().is_none() {
        Some("has no active port (check its cable and switch with `rdma link`)".into())
    } else if device.node.is_none() || !device.open {
        Some("has no uverbs node that this caller can open (is ib_uverbs loaded?)".into())
    } else {
        None
    }
}

pub fn usable<'a>(fabric: &'a Fabric, config: &Config) -> Vec<&'a RdmaDevice> {
    fabric.devices.iter().filter(|device| obstacle(device, config).is_none()).collect()
}

#[inline(never)]
pub(super) fn choose<'a>(
    inputs: &Inputs<'a>,
    asked: &Asked<Rdma>,
    cards: &[Card],
) -> Result<Vec<Chosen<'a>>> {
    let chosen = select(inputs, &asked.value, cards).with_context(|| asked.to_string())?;
    let cite = |(device, why)| Chosen { device, reason: format!("{asked}{why}") };
    Ok(chosen.into_iter().map(cite).collect())
}

/// The devices that `MELLANOX_VISIBLE_DEVICES` or `NVIDIA_MOFED` asks for. Sites set those for
/// every node, so finding nothing for "all" is no error.
pub(super) fn choose_by_variable<'a>(
    plan: &mut Plan,
    inputs: &Inputs<'a>,
) -> Result<Vec<Chosen<'a>>> {
    let Some(asked) = &inputs.request.vendor_rdma else { return Ok(Vec::new()) };
    let mut listed: Vec<_> = inputs.inventory.fabric.devices.iter().collect();
    listed.retain(|device| device.mellanox || asked.value == VendorRdma::All);
    let devices = if let VendorRdma::Mellanox(words) = &asked.value {
        let find = |word: &String| match word.parse::<usize>() {
            Ok(index) => {
                let count = listed.len();
                let device = listed.get(index).with_context(|| {
                    format!("there is no device {index}: this node has {count}, counted from 0")
                });
                by_name(inputs, &device?.name)
            }
            Err(_) => by_name(inputs, word),
        };
        words.iter().map(find).collect::<Result<_>>().with_context(|| asked.to_string())?
    } else {
        listed.retain(|device| obstacle(device, inputs.config).is_none());
        listed
    };
    if devices.is_empty() {
        plan.warn("no RDMA", format!("{asked}: this node has no such device to give"));
    } else if let Err(error) = check_namespace_mode(inputs) {
        plan.warn(asked.to_string(), error.to_string());
    }
    Ok(devices.into_iter().map(|device| Chosen { device, reason: asked.to_string() }).collect())
}

fn select<'a>(
    inputs: &Inputs<'a>,
    wanted: &Rdma,
    cards: &[Card],
) -> Result<Vec<(&'a RdmaDevice, String)>> {
    let Inputs { config, inventory, .. } = *inputs;
    let fabric = &inventory.fabric;
    ensure!(
        !fabric.devices.is_empty(),
        "this node has no RDMA device; load its driver, or ask for \"auto\" to run with or without"
    );
    check_namespace_mode(inputs)?;
    ensure!(
        *wanted != Rdma::Auto || !has_rdma_already(inputs),
        "the bundle has an RDMA device already"
    );

    if let Rdma::Named(names) = wanted {
        return names.iter().map(|name| Ok((by_name(inputs, name)?, String::new()))).collect();
    }
    let usable = usable(fabric, config);
    if usable.is_empty() {
        let obstacles = fabric
            .devices
            .iter()
            .filter_map(|d| Some(format!("{} {}", d.name, obstacle(d, config)?)));
        bail!("no RDMA device can be given: {}", words::join(obstacles, "; "));
    }
    if *wanted == Rdma::All || cards.is_empty() {
        return Ok(usable.into_iter().map(|device| (device, String::new())).collect());
    }

    let pairs = pair(&fabric.gpu_places, &usable);
    let mut chosen: Vec<(&RdmaDevice, String)> = Vec::new();
    for (address, label) in cards {
        let (device, closeness) = *pairs
            .get(address)
            .with_context(|| format!("the kernel does not list the GPU at {address}"))?;
        let why = format!("GPU {label} ({closeness})");
        match chosen.iter_mut().find(|(other, _)| other.name == device.name) {
            Some((_, reason)) => *reason += &format!(", {why}"),
            None => chosen.push((device, format!(": nearest to {why}"))),
        }
    }
    Ok(chosen)
}

fn check_namespace_mode(inputs: &Inputs) -> Result<()> {
    ensure!(
        !inputs.inventory.fabric.exclusive
            || matches!(inputs.inventory.network.namespace, Namespace::Host),
        "the kernel keeps RDMA devices to one network namespace; use the host's, or run \
         `rdma system set netns shared`"
    );
    Ok(())
}

fn by_name<'a>(inputs: &Inputs<'a>, name: &str) -> Result<&'a RdmaDevice> {
    let devices = &inputs.inventory.fabric.devices;
    let Some(device) = devices.iter().find(|device| device.name.eq_ignore_ascii_case(name)) else {
        let names = || devices.iter().map(|device| device.name.as_str());
        bail!(
            "there is no RDMA device {name:?}; {}this node has {}",
            words::suggestion(name, ["nearest", "all", "auto", "none"].into_iter().chain(names())),
            words::join(names(), ", ")
        );
    };
    match obstacle(device, inputs.config) {
        Some(obstacle) => bail!("{} {obstacle}", device.name),
        None => Ok(device),
    }
}

fn has_rdma_already(inputs: &Inputs) -> bool {
    let mut nodes =
        inputs.inventory.fabric.devices.iter().filter_map(|device| device.node.as_ref());
    nodes.any(|node| {
        // enroot's /dev is the host's unless it is restricted, which says nothing of what was meant.
        inputs.container.can_open(node) && !inputs.container.under_enroot
            || inputs.specs.nodes().any(|other| other.is_same_device(node))
    })
}

pub(super) fn add(plan: &mut Plan, inputs: &Inputs, chosen: &[Chosen]) {
    let Inputs { container, config, request, inventory, .. } = *inputs;
    if chosen.is_empty() {
        return;
    }
    for Chosen { device, reason } in chosen {
        let Some(node) = device.node.as_ref().filter(|_| !plan.rdma.contains(&device.name)) else {
            continue;
        };
        plan.give(node, container);
        plan.rdma.push(device.name.clone());
        plan.note(format!("RDMA device {} ({})", device.name, node.path.display()), reason);
    }
    if request.rdma.as_ref().is_some_and(|asked| asked.value == Rdma::All) {
        for device in inventory.fabric.devices.iter().filter(|d| config.rdma.includes(&d.name)) {
            if let Some(obstacle) = obstacle(device, config) {
                plan.warn(
                    format!("RDMA device {} is left out", device.name),
                    format!("it {obstacle}"),
                );
            }
        }
    }
    match &inventory.fabric.connection_manager {
        Some(node) => plan.give(node, container),
        // EFA has no connections to manage.
        None if chosen.iter().all(|c| c.device.link_layer() == Some(LinkLayer::Other)) => {}
        None => plan.warn("no rdma_cm", "librdmacm will not work until rdma_ucm is loaded"),
    }

    if container.bundle.process.rlimits.iter().any(Rlimit::is_memlock) {
        plan.note("memlock", "left as the bundle sets it");
        return;
    }
    plan.memlock = Some(inventory.memlock);
    match inventory.memlock {
        RLIM_INFINITY => plan.note("memlock unlimited", "RDMA pins the memory that it moves"),
        bytes => plan.warn(
            format!("memlock {} KiB", bytes >> 10),
            "the most that this caller can give; raise its own limit for larger buffers",
        ),
    }
}
