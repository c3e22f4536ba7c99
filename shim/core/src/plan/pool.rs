//! A host's slice of a subnet, from which it leases addresses to its containers.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use gpushim_config::Addresses;
use ipnet::Ipv4Net;
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    /// Addresses carry this prefix, so that the containers of all hosts reach each other without a
    /// router.
    pub subnet: Ipv4Net,
    pub slice: Ipv4Net,
}

impl Pool {
    /// Cuts `subnet` into one slice for each address that the interface's network can hold, and takes
    /// the slice that matches the interface's address. Hosts on one network then never overlap, and
    /// need no coordination.
    pub fn for_host(subnet: Ipv4Net, interface: Ipv4Net) -> Result<Self> {
        const SMALLEST_SLICE: u8 = 30;
        let host_bits = 32 - interface.prefix_len();
        ensure!(
            host_bits > 0,
            "its address {interface} has no host part; give it its network's prefix"
        );
        let slice_len = subnet.prefix_len() + host_bits;
        ensure!(
            slice_len <= SMALLEST_SLICE,
            "the {host_bits}-bit host part of {interface} does not fit in the subnet {subnet}; use a \
             /{} or a larger one",
            SMALLEST_SLICE.saturating_sub(host_bits)
        );
        ensure!(
            !subnet.contains(&interface.addr()) && !interface.contains(&subnet),
            "the subnet {subnet} overlaps the interface's network {}; use an unused one",
            interface.trunc()
        );
        let host_part = (interface.addr() & interface.hostmask()).to_bits();
        let start = subnet.network().to_bits() | host_part << (32 - slice_len);
        Ok(Self { subnet, slice: Ipv4Net::new(start.into(), slice_len)? })
    }

    /// The `ipam` object with which `host-local` leases this slice.
    pub fn ipam(&self) -> serde_json::Value {
        let (first, last) = self.range();
        let range = json!({ "subnet": self.subnet, "rangeStart": first, "rangeEnd": last });
        json!({ "type": Addresses::HOST_LOCAL, "ranges": [[range]] })
    }

    /// The first and last address to lease.
    pub fn range(&self) -> (Ipv4Addr, Ipv4Addr) {
        ((self.slice.network().to_bits() + 1).into(), (self.slice.broadcast().to_bits() - 1).into())
    }
}
