//! The variables that keep NCCL and UCX to what was chosen.

use std::path::Path;

use gpushim_cdi::Mount;
use gpushim_config::{Net, words};

use super::{Inputs, Plan, net, rdma};
use crate::node::network::Namespace;

/// NCCL would see the same flat bus that we would, and pair GPUs and devices by chance.
pub(super) fn share_topology(plan: &mut Plan, inputs: &Inputs) {
    const VARIABLE: &str = "NCCL_TOPO_FILE";
    let (container, Some(file)) = (inputs.container, &inputs.inventory.fabric.topology) else {
        return;
    };
    match plan.env(VARIABLE, container) {
        Some(named) if Path::new(named) == file => {
            plan.mount(&Mount::bind(file, file, "ro"), container)
        }
        Some(_) => plan.note(VARIABLE, "left as it was set"),
        None => {
            let path = if container.has_private_dev() {
                "/dev/gpushim-topology.xml".as_ref()
            } else {
                &**file
            };
            plan.mount(&Mount::bind(file, path, "ro"), container);
            let reason = format!("{} describes this machine's flat PCI bus", file.display());
            plan.set_env(VARIABLE, &path.to_string_lossy(), &reason);
        }
    }
}

/// Sets a library's variable only where the library would choose wrongly, and never over the user's.
pub(super) fn steer_libraries(
    plan: &mut Plan,
    inputs: &Inputs,
    devices: &[rdma::Chosen],
    interfaces: &[net::Chosen],
) {
    let Inputs { container, request, inventory, .. } = *inputs;
    let mut offer = |name: &str, value: String, reason: &str| match plan.env(name, container) {
        None => plan.set_env(name, &value, reason),
        Some(_) => plan.note(name, "left as it was set"),
    };
    let mut names: Vec<&str> = interfaces.iter().map(|interface| &*interface.name).collect();
    if request.net.as_ref().is_some_and(|net| matches!(net.value, Net::Named(_))) {
        // Without the "=", NCCL matches each name as a prefix.
        offer("NCCL_SOCKET_IFNAME", format!("={}", names.join(",")), "the interfaces asked for");
    }

    let others_visible = inventory.fabric.devices.iter().any(|other| {
        !devices.iter().any(|chosen| chosen.device.name == other.name)
            && other.node.as_ref().is_some_and(|node| container.can_open(node))
    });
    if devices.is_empty() || !others_visible {
        return;
    }
    let ports = devices.iter().flat_map(|rdma::Chosen { device, .. }| {
        device.active_ports().map(|port| format!("{}:{}", device.name, port.number))
    });
    let ports = words::join(ports, ",");
    let reason = "the container can open other RDMA devices too";
    offer("NCCL_IB_HCA", format!("={ports}"), reason);
    // A list with no interface in it would turn UCX's TCP off.
    if names.is_empty() {
        let present = match &inventory.network.namespace {
            Namespace::Host => inventory.network.interfaces.as_slice(),
            Namespace::Joined(interfaces) => interfaces,
            Namespace::New => &[],
        };
        let usable =
            present.iter().filter(|link| link.up && link.address.is_some() && link.name != "lo");
        names.extend(usable.map(|link| &*link.name));
    }
    let names = if names.is_empty() { "eth0".into() } else { names.join(",") };
    offer("UCX_NET_DEVICES", format!("{ports},{names}"), reason);
}
