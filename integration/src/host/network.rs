//! The simulated host's network interfaces: real veth pairs to a neighbouring network namespace.

use anyhow::Result;

use crate::machines::Machine;
use crate::shell::{run, scratch_dir, write_program};

/// The name of the namespace at the other end of every cable.
pub const NEIGHBOUR: &str = "neighbour";
/// The subnet of containers' addresses. This host's address ends in .37, so it has 10.200.37.0/24.
pub const SUBNET: &str = "10.200.0.0/16";
/// The address that a container on the neighbour would have.
pub const NEIGHBOUR_ADDRESS: &str = "10.200.1.1";

pub fn build(machine: &Machine) -> Result<()> {
    run("ip link set lo up")?;
    run(&format!("ip netns add {NEIGHBOUR}"))?;
    cable("eth0", 1500, "198.51.100.37/24", "198.51.100.1/24")?;
    for interface in machine.nics.iter().filter_map(|nic| nic.interface) {
        cable(interface, 9000, "192.0.2.37/24", &format!("{NEIGHBOUR_ADDRESS}/16"))?;
    }
    Ok(())
}

/// Makes a second host that shares this one's hardware and configuration. It has a network namespace
/// called `name` and a separate `/run/gpushim`. Returns a program that runs a command there.
pub fn add_twin(name: &str) -> Result<String> {
    run(&format!("ip netns add {name}"))?;
    std::fs::create_dir_all("/run/gpushim")?;
    let inner =
        format!("mount --bind {} /run/gpushim && exec \"$@\"", scratch_dir("state")?.display());
    let script = format!(
        "#!/bin/sh\nexec nsenter --net=/run/netns/{name} unshare --mount sh -c '{inner}' sh \"$@\"\n"
    );
    write_program(format!("/usr/local/bin/on-{name}"), script).map(|()| format!("on-{name}"))
}

pub fn cable(name: &str, mtu: u32, address: &str, far_address: &str) -> Result<()> {
    run(&format!(
        "ip link add {name} mtu {mtu} type veth peer name {name} mtu {mtu} netns {NEIGHBOUR}"
    ))?;
    for (ip, address) in [("ip".into(), address), (format!("ip -n {NEIGHBOUR}"), far_address)] {
        run(&format!("{ip} address add {address} dev {name}"))?;
        run(&format!("{ip} link set {name} up"))?;
    }
    Ok(())
}
