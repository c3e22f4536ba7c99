//! The variables that limit NCCL and UCX to the chosen devices. Each is set only if the library
//! would otherwise choose wrongly, and never replaces a value that the user has set.

use std::path::Path;

use anyhow::Result;
use gpushim_cdi::Mount;
use gpushim_config::{Net, words};

use super::draft::Draft;
use super::{net, rdma};
use crate::facts::network::{Namespace, Network};

pub fn name_interfaces(draft: &mut Draft, interfaces: &[net::Chosen]) {
    if draft.request.net.as_ref().is_some_and(|net| matches!(net.value, Net::Named(_))) {
        let names = words::join(interfaces.iter().map(|interface| &interface.name), ",");
        // Without the "=", NCCL matches each name as a prefix.
        set_unless_set(
            draft,
            "NCCL_SOCKET_IFNAME",
            &format!("={names}"),
            "the interfaces asked for",
        );
    }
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
