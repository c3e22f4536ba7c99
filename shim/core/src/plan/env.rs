//! The variables that limit NCCL and UCX to the chosen devices. Each is set only if the library
//! would otherwise choose wrongly, and never replaces a value that the user has set.

use std::path::Path;

use anyhow::Result;
use gpushim_cdi::Mount;
use gpushim_config::words;

use super::draft::Draft;
use super::{net, rdma};
use crate::facts::network::{Namespace, Network};

pub fn name_interfaces(draft: &mut Draft, interfaces: &[net::Chosen]) {
    const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
    let named = interfaces.iter().filter(|interface| interface.is_named);
    let names: Vec<&str> = named.map(|interface| &*interface.name).collect();
    if !names.is_empty() {
        warn_unless_selected(draft, VARIABLE, &names);
        // Without the "=", NCCL matches each name as a prefix.
        let value = format!("={}", names.join(","));
        set_unless_set(draft, VARIABLE, &value, "the interfaces asked for");
    }
}

/// An image that was built for another cluster can make NCCL fall back to TCP in silence.
pub fn warn_if_nccl_avoids(draft: &mut Draft, devices: &[rdma::Chosen]) {
    let names: Vec<&str> = devices.iter().map(|chosen| &*chosen.device.name).collect();
    warn_unless_selected(draft, "NCCL_IB_HCA", &names);
    if draft.request.rdma.is_some() && draft.env("NCCL_IB_DISABLE").is_some_and(|v| v == "1") {
        draft.warn("NCCL will not use RDMA", "the container has NCCL_IB_DISABLE=1; set it to 0");
    }
}

fn warn_unless_selected(draft: &mut Draft, variable: &str, names: &[&str]) {
    if let Some(list) = draft.env(variable)
        && !names.iter().any(|name| nccl_selects(&list, name))
    {
        let names = names.join(",");
        draft.warn(
            format!("NCCL will not use {names}"),
            format!("the container has {variable}={list}; set it to \"={names}\""),
        );
    }
}

/// In NCCL's lists, a leading "^" excludes, and then a leading "=" turns prefixes into exact names. A
/// device's name may be followed by a port.
fn nccl_selects(list: &str, name: &str) -> bool {
    let (excludes, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let entries = list.split(',').filter(|entry| !entry.is_empty());
    let mut entries = entries.map(|entry| entry.split(':').next().unwrap_or(entry));
    let matches = |entry| if is_exact { name == entry } else { name.starts_with(entry) };
    list.is_empty() || entries.any(matches) != excludes
}

pub fn hide_other_rdma_devices(
    draft: &mut Draft,
    devices: &[rdma::Chosen],
    interfaces: &[net::Chosen],
) -> Result<()> {
    let can_open_others = draft.facts.rdma()?.devices.iter().any(|other| {
        !devices.iter().any(|chosen| chosen.device.name == other.name)
            && other.node.as_ref().is_some_and(|node| draft.container.can_open(node))
    });
    if !can_open_others {
        return Ok(());
    }
    let ports = devices.iter().flat_map(|rdma::Chosen { device, .. }| {
        device.active_ports().map(|port| format!("{}:{}", device.name, port.number))
    });
    let ports = words::join(ports, ",");
    let reason = "the container can open other RDMA devices too";
    set_unless_set(draft, "NCCL_IB_HCA", &format!("={ports}"), reason);

    // UCX turns TCP off if its list has no interface.
    let mut names: Vec<&str> = interfaces.iter().map(|interface| &*interface.name).collect();
    if names.is_empty() {
        names = containers_interfaces(draft.facts.network()?);
    }
    set_unless_set(draft, "UCX_NET_DEVICES", &format!("{ports},{}", names.join(",")), reason);
    Ok(())
}

/// Gives NCCL the host's topology file. Without it, NCCL would see a flat PCI bus, and would pair GPUs
/// with RDMA devices by chance.
pub fn share_topology(draft: &mut Draft) -> Result<()> {
    const VARIABLE: &str = "NCCL_TOPO_FILE";
    let Some(file) = draft.facts.rdma()?.topology.as_deref() else { return Ok(()) };
    match draft.env(VARIABLE) {
        Some(named) if Path::new(&named) == file => draft.mount([&Mount::bind(file, file, "ro")]),
        Some(_) => draft.note(VARIABLE, "left as it was set"),
        None => {
            let has_private_dev = draft.container.has_private_dev();
            let path = if has_private_dev { Path::new("/dev/gpushim-topology.xml") } else { file };
            draft.mount([&Mount::bind(file, path, "ro")]);
            let reason = format!("{} describes this host's real PCI layout", file.display());
            draft.set_env(VARIABLE, &path.to_string_lossy(), &reason);
        }
    }
    Ok(())
}

/// The working interfaces in the container's namespace. If it has none yet, its engine will add `eth0`.
fn containers_interfaces(network: &Network) -> Vec<&str> {
    let present = match &network.namespace {
        Namespace::Host => network.interfaces.as_slice(),
        Namespace::Joined(interfaces) => interfaces,
        Namespace::New => &[],
    };
    let working =
        present.iter().filter(|link| link.up && link.address.is_some() && link.name != "lo");
    let names: Vec<&str> = working.map(|link| &*link.name).collect();
    if names.is_empty() { vec!["eth0"] } else { names }
}

fn set_unless_set(draft: &mut Draft, name: &str, value: &str, reason: &str) {
    match draft.env(name) {
        None => draft.set_env(name, value, reason),
        Some(_) => draft.note(name, "left as it was set"),
    }
}
