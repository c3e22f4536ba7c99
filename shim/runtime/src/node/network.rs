//! The host's interfaces, and the network namespace that the container will have.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use caps::Capability;
use gpushim_config::Config;
use ipnet::Ipv4Net;
use nix::ifaddrs::getifaddrs;
use nix::libc::ARPHRD_ETHER;
use nix::net::if_::InterfaceFlags;

use crate::container::Container;
use crate::net::within;
use crate::sys::{has_capability, is_same_file};

#[derive(Debug, Default)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    pub namespace: Namespace,
    /// Those of the configuration's IPAM plugins that are installed.
    pub plugins: Vec<PathBuf>,
    /// The caller may make child links of the host's interfaces.
    pub may_attach: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub name: String,
    /// Switched on, and with a carrier.
    pub up: bool,
    pub index: u32,
    pub ethernet: bool,
    /// The primary address.
    pub address: Option<Ipv4Net>,
}

#[derive(Clone, Debug, Default)]
pub enum Namespace {
    #[default]
    Host,
    /// One that the runtime will make for this container.
    New,
    /// One that exists already, with these interfaces.
    Joined(Vec<Interface>),
}

impl Network {
    #[inline(never)]
    pub fn read(container: &Container, config: &Config) -> Result<Self> {
        let may_attach = has_capability(Capability::CAP_NET_ADMIN);
        let installed = |listed: &gpushim_config::Network| {
            config
                .cni_dirs
                .iter()
                .map(|dir| dir.join(listed.addresses.plugin()))
                .find(|path| path.is_file())
        };
        Ok(Self {
            interfaces: interfaces()?,
            namespace: namespace(container, may_attach)?,
            plugins: config.networks.iter().filter_map(installed).collect(),
            may_attach,
        })
    }
}

fn namespace(container: &Container, may_attach: bool) -> Result<Namespace> {
    let path = match container.bundle.namespace("network") {
        None => return Ok(Namespace::Host),
        Some(namespace) if namespace.path.as_os_str().is_empty() => return Ok(Namespace::New),
        Some(namespace) => &namespace.path,
    };
    let read = || {
        // A host-network pod's container has a path too.
        if is_same_file(path, "/proc/self/ns/net") {
            return Ok(Namespace::Host);
        }
        anyhow::ensure!(fs::metadata(path)?.is_file(), "it is not a namespace");
        let links = if may_attach { within(&File::open(path)?, interfaces)? } else { Vec::new() };
        Ok(Namespace::Joined(links))
    };
    read().with_context(|| format!("cannot read the network namespace {}", path.display()))
}

/// Those of the calling thread's namespace.
pub fn interfaces() -> Result<Vec<Interface>> {
    let entries: Vec<_> = getifaddrs().context("cannot list the network interfaces")?.collect();
    let mut addresses = std::collections::HashMap::new();
    for entry in &entries {
        let ipv4 = |address: Option<nix::sys::socket::SockaddrStorage>| {
            Some(address?.as_sockaddr_in()?.ip())
        };
        if let Some((address, mask)) = ipv4(entry.address).zip(ipv4(entry.netmask)) {
            addresses.entry(&entry.interface_name).or_insert(Ipv4Net::with_netmask(address, mask)?);
        }
    }
    let links = entries.iter().filter_map(|entry| {
        let link = *entry.address?.as_link_addr()?;
        Some(Interface {
            name: entry.interface_name.clone(),
            up: entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOWER_UP),
            index: link.ifindex().try_into().ok()?,
            ethernet: link.hatype() == ARPHRD_ETHER,
            address: addresses.get(&entry.interface_name).copied(),
        })
    });
    Ok(links.collect())
}
