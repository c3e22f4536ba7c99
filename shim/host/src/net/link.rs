//! Configuring a new link with the addresses and routes of its lease.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpushim_config::LinkMode;
use gpushim_core::wire::link::{Attachment, MAC_PREFIX};
use ipnet::IpNet;
use nix::net::if_::if_indextoname;

use super::ipam::{Address, Leased};
use super::netlink::{Netlink, Source};
use crate::log::PassOver;
use crate::system::netns::within;

const MAIN_TABLE: u32 = 254;

pub fn configure(
    namespace: &File,
    netlink: &Netlink,
    index: u32,
    attachment: &Attachment,
    leased: &Leased,
) -> Result<()> {
    let ipv4 = leased.ips.iter().find_map(|ip| match ip.address {
        IpNet::V4(address) => Some(address.addr()),
        IpNet::V6(_) => None,
    });
    // An ipvlan link shares its parent's MAC address, and a DHCP lease is tied to the MAC address
    // that requested it.
    let may_set_mac = attachment.mode == LinkMode::Macvlan && attachment.ipam["type"] != "dhcp";
    let mac = if may_set_mac { ipv4.map(mac_of) } else { None };
    let has_ipv6 = leased.ips.iter().any(|ip| ip.address.addr().is_ipv6());
    if mac.is_none() || has_ipv6 {
        within(namespace, || announce_addresses(index, has_ipv6))?;
    }
    for Address { address, .. } in &leased.ips {
        retry_while_in_use(|| netlink.add_address(index, *address))
            .with_context(|| format!("cannot add {address}"))?;
    }
    retry_while_in_use(|| netlink.bring_up(index, mac)).context("cannot bring the link up")?;
    for address in &leased.ips {
        route(netlink, index, attachment, address, leased).with_context(|| {
            format!("cannot route from {}; check the gateways in ipam", address.address)
        })?;
    }
    Ok(())
}

/// Makes the link announce its addresses when it comes up, because neighbours may have cached them with
/// another MAC address.
fn announce_addresses(index: u32, has_ipv6: bool) -> Result<()> {
    let name = if_indextoname(index)?.into_string()?;
    let mut settings = vec![("ipv4", "arp_notify", "1")];
    if has_ipv6 {
        // Docker before version 26 turns IPv6 off for the whole namespace.
        settings.extend([("ipv6", "ndisc_notify", "1"), ("ipv6", "disable_ipv6", "0")]);
    }
    for (family, key, value) in settings {
        // An engine that itself runs in a container has a read-only /proc/sys. The link still works.
        let path = format!("/proc/sys/net/{family}/conf/{name}/{key}");
        fs::write(&path, value).pass_over(&path);
    }
    Ok(())
}

/// A locally administered MAC address that is derived from the IP address.
///
/// The neighbours' ARP entries then stay valid when a lease passes to the next container. The kernel also
/// refuses to bring up two child links with one MAC address, so an IP address is never live twice, even
/// while a dead namespace is still being torn down.
fn mac_of(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [MAC_PREFIX[0], MAC_PREFIX[1], a, b, c, d]
}

/// The last container with this address may have stopped so recently that its link still exists.
fn retry_while_in_use(step: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        match step() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10));
            }
            done => return done,
        }
    }
}

/// Gives the link a routing table, for packets from its address and for sockets bound to it. Replies then
/// leave by the link that the request came in on, and the container's default route is unchanged.
fn route(
    netlink: &Netlink,
    index: u32,
    attachment: &Attachment,
    local: &Address,
    leased: &Leased,
) -> io::Result<()> {
    let (table, address) = (index, local.address.addr());
    netlink.add_route(table, index, local.address.trunc(), None)?;
    let anywhere: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let default = local.gateway.map(|gateway| (IpNet::new_assert(anywhere, 0), Some(gateway)));
    let listed =
        leased.routes.iter().filter(|route| route.dst.addr().is_ipv4() == address.is_ipv4());
    let listed = listed.map(|route| {
        let gateway = route.gw.or(local.gateway);
        // A route has no next hop if it has no gateway, or if it leads to the gateway itself.
        let is_hop =
            |gateway: &IpAddr| !gateway.is_unspecified() && route.dst != IpNet::from(*gateway);
        (route.dst.trunc(), gateway.filter(is_hop))
    });
    let mut routes: Vec<_> = default.into_iter().chain(listed).collect();
    // Direct routes come first, because the kernel accepts a gateway only if it has a route to it.
    routes.sort_by_key(|(_, gateway)| gateway.is_some());
    for (destination, gateway) in routes {
        netlink.add_route(table, index, destination, gateway)?;
        // Without this, an unbound socket would reach that network through the container's default
        // interface.
        if destination.prefix_len() > 0 {
            netlink.add_route(MAIN_TABLE, index, destination, gateway)?;
        }
    }
    netlink.add_rule(table, address, Source::Address)?;
    netlink.add_rule(table, address, Source::BoundTo(&attachment.name))
}
