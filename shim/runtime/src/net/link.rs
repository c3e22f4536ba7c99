//! Giving a new link what its lease says.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpushim_config::LinkMode;
use ipnet::IpNet;
use nix::net::if_::if_indextoname;

use super::ipam::{Address, Granted};
use super::netlink::{Netlink, Source};
use super::{Attachment, within};

const MAIN_TABLE: u32 = 254;

pub fn configure(
    namespace: &File,
    netlink: &Netlink,
    index: u32,
    attachment: &Attachment,
    granted: &Granted,
) -> Result<()> {
    let mac = granted.ips.iter().find_map(|ip| match ip.address {
        IpNet::V4(address) => Some(mac_of(address.addr())),
        IpNet::V6(_) => None,
    });
    // A DHCP server has leased the address to the MAC address that the link asked with.
    let mac =
        mac.filter(|_| attachment.mode == LinkMode::Macvlan && attachment.ipam["type"] != "dhcp");
    let has_ipv6 = granted.ips.iter().any(|ip| ip.address.addr().is_ipv6());
    if mac.is_none() || has_ipv6 {
        within(namespace, || tune(index, has_ipv6))?;
    }
    for Address { address, .. } in &granted.ips {
        once_free(|| netlink.add_address(index, *address))
            .with_context(|| format!("cannot add {address}"))?;
    }
    once_free(|| netlink.bring_up(index, mac)).context("cannot bring the link up")?;
    for address in &granted.ips {
        route(netlink, index, attachment, address, granted).with_context(|| {
            format!("cannot route from {}; check the gateways in ipam", address.address)
        })?;
    }
    Ok(())
}

/// Has the link announce its addresses as it comes up, since neighbours may know them by another MAC
/// address. Docker before 26 turns IPv6 off for the whole namespace.
fn tune(index: u32, has_ipv6: bool) -> Result<()> {
    let name = if_indextoname(index)?.into_string()?;
    let ipv6 = [("ipv6", "ndisc_notify", "1"), ("ipv6", "disable_ipv6", "0")];
    for (family, key, value) in
        ipv6.into_iter().filter(|_| has_ipv6).chain([("ipv4", "arp_notify", "1")])
    {
        // Where an engine's own /proc/sys is read-only, the link still works.
        let _ = fs::write(format!("/proc/sys/net/{family}/conf/{name}/{key}"), value);
    }
    Ok(())
}

/// Locally administered, then `g`, then the address. The kernel will not bring up two children with
/// one MAC address, so an address cannot be live twice even while a dead namespace is torn down; and
/// the neighbours' ARP entries stay right when a lease passes to the next container.
fn mac_of(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [0x02, 0x67, a, b, c, d]
}

/// An address's last holder may be dead, with the kernel yet to remove its link.
fn once_free(step: impl Fn() -> io::Result<()>) -> io::Result<()> {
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

/// What is sent from this address, or bound to this link, goes by a table of the link's own, so
/// each rail answers by itself and the container's default route stays.
fn route(
    netlink: &Netlink,
    index: u32,
    attachment: &Attachment,
    own: &Address,
    granted: &Granted,
) -> io::Result<()> {
    let (table, address) = (index, own.address.addr());
    netlink.add_route(table, index, own.address.trunc(), None)?;
    let anywhere: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let default = own.gateway.map(|gateway| (IpNet::new_assert(anywhere, 0), Some(gateway)));
    let listed =
        granted.routes.iter().filter(|route| route.dst.addr().is_ipv4() == address.is_ipv4());
    let listed = listed.map(|route| {
        let gateway = route.gw.or(own.gateway);
        // A route to the gateway itself, or with none, is on the link.
        let is_hop =
            |gateway: &IpAddr| !gateway.is_unspecified() && route.dst != IpNet::from(*gateway);
        (route.dst.trunc(), gateway.filter(is_hop))
    });
    let mut routes: Vec<_> = default.into_iter().chain(listed).collect();
    // The kernel takes a gateway only if it has a way to it.
    routes.sort_by_key(|(_, gateway)| gateway.is_some());
    for (destination, gateway) in routes {
        netlink.add_route(table, index, destination, gateway)?;
        // A socket that binds nothing would otherwise reach that network by the slow interface.
        if destination.prefix_len() > 0 {
            netlink.add_route(MAIN_TABLE, index, destination, gateway)?;
        }
    }
    netlink.add_rule(table, address, Source::Address)?;
    netlink.add_rule(table, address, Source::BoundTo(&attachment.name))
}
