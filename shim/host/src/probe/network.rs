//! The host's interfaces, and the network namespace that a container will have.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use caps::Capability;
use gpushim_config::Config;
use gpushim_core::container::Container;
use gpushim_core::facts::network::{Interface, Namespace, Network};
use ipnet::Ipv4Net;
use nix::ifaddrs::getifaddrs;
use nix::libc::ARPHRD_ETHER;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use nix::unistd::{AccessFlags, access};

use super::docker;
use crate::log::PassOver;
use crate::net::Ledger;
use crate::state;
use crate::system::files::is_same_file;
use crate::system::netns::within;
use crate::system::privileges::has_capability;
use crate::system::trust;

pub(super) fn read(container: &Container, config: &Config) -> Result<Network> {
    tracing::debug!("probing the network interfaces");
    let may_attach = has_capability(Capability::CAP_NET_ADMIN);
    let find_plugin = |offer: &gpushim_config::Network| {
        let mut paths = config.cni_dirs.iter().map(|dir| dir.join(offer.addresses.plugin()));
        paths.find(|path| path.is_file() && access(path, AccessFlags::X_OK).is_ok())
    };
    let namespace = namespace(container, may_attach)?;
    let attached = match (&namespace, container.bundle.namespace("network")) {
        (Namespace::Joined(_), Some(joined)) if may_attach => {
            within(&File::open(&joined.path)?, || Ledger::links_here(&state::dir()?))?
        }
        _ => Vec::new(),
    };
    let asks_docker = matches!(namespace, Namespace::New) && config.defaults.give_network();
    let plugins: Vec<_> = config.networks.iter().filter_map(find_plugin).collect();
    let doubt = |plugin: &PathBuf| Some((plugin.clone(), trust::check(plugin).err()?.to_string()));
    Ok(Network {
        interfaces: interfaces()?,
        docker: if asks_docker { docker::network(container) } else { None },
        namespace,
        attached,
        untrusted_plugins: plugins.iter().filter_map(doubt).collect(),
        plugins,
        may_attach,
    })
}

fn namespace(container: &Container, may_attach: bool) -> Result<Namespace> {
    let path = match container.bundle.namespace("network") {
        None => return Ok(Namespace::Host),
        Some(namespace) if namespace.path.as_os_str().is_empty() => return Ok(Namespace::New),
        Some(namespace) => &namespace.path,
    };
    let read = || {
        // The container of a pod with `hostNetwork` has a path too, which leads to the host's namespace.
        if is_same_file(path, "/proc/self/ns/net") {
            return Ok(Namespace::Host);
        }
        ensure!(fs::metadata(path)?.is_file(), "it is not a namespace");
        let list = || within(&File::open(path)?, interfaces);
        // A rootless engine can look into the namespaces that it has made, but not into others.
        let links =
            if may_attach { list()? } else { list().pass_over(path.display()).unwrap_or_default() };
        Ok(Namespace::Joined(links))
    };
    read().with_context(|| format!("cannot read the network namespace {}", path.display()))
}

/// The interfaces in the calling thread's network namespace.
pub fn interfaces() -> Result<Vec<Interface>> {
    let entries: Vec<_> = getifaddrs().context("cannot list the network interfaces")?.collect();
    let ipv4 = |address: Option<SockaddrStorage>| Some(address?.as_sockaddr_in()?.ip());
    let mut addresses = HashMap::new();
    for entry in &entries {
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
