//! The host interfaces that the container gets.

use anyhow::{Context, Result, bail, ensure};
use gpushim_config::{Addresses, Net, Network, Permission, words};

use ipnet::Ipv4Net;

use super::{Inputs, Plan, rdma};
use crate::allocation::pod::Pod;
use crate::net::{Attachment, Pool, child_index};
use crate::node::network::{Interface, Namespace};
use crate::node::rdma::LinkLayer;

pub(super) struct Chosen {
    /// What the container calls it.
    pub name: String,
    /// `None` in the host's namespace, where it is there already.
    attachment: Option<Attachment>,
    reason: String,
}

/// The interfaces that were asked for, or that `devices` cannot work without.
pub(super) fn choose(inputs: &Inputs, devices: &[rdma::Chosen]) -> Result<Vec<Chosen>> {
    let asked = inputs.request.net.as_ref();
    if asked.is_some_and(|asked| asked.value != Net::Nearest) {
        return choose_named(inputs);
    }
    if let Some(asked) = asked {
        ensure!(
            !devices.is_empty(),
            "{asked}: it means the interfaces of the RDMA devices, and none was asked for; add \
             gpushim/rdma=nearest, or name an interface"
        );
    }
    let mut chosen = Vec::new();
    for rdma::Chosen { device, .. } in devices {
        for port in device.active_ports() {
            let reason = match asked {
                Some(asked) => format!("{asked}: the interface of {}", device.name),
                None if port.link_layer == LinkLayer::Ethernet => {
                    format!("RoCE on {} needs its interface", device.name)
                }
                None => continue,
            };
            let name = port.interface.as_deref().context("it has none");
            if let Err(error) = name.and_then(|name| pick(inputs, name, &reason, &mut chosen)) {
                bail!("{reason}: {error:#}; or set gpushim/net=none if something else provides it");
            }
        }
    }
    Ok(chosen)
}

pub(super) fn choose_named(inputs: &Inputs) -> Result<Vec<Chosen>> {
    let mut chosen = Vec::new();
    if let Some(asked) = &inputs.request.net
        && let Net::Named(names) = &asked.value
    {
        for name in names {
            pick(inputs, name, &asked.origin, &mut chosen).with_context(|| asked.to_string())?;
        }
    }
    Ok(chosen)
}

fn pick(inputs: &Inputs, name: &str, reason: &str, chosen: &mut Vec<Chosen>) -> Result<()> {
    let network = &inputs.inventory.network;
    let Some(parent) = network.interfaces.iter().find(|interface| interface.name == name) else {
        let names = network.interfaces.iter().map(|interface| interface.name.as_str());
        let suggestion = words::suggestion(name, ["nearest", "none"].into_iter().chain(names));
        bail!("this node has no interface {name:?}; {suggestion}`gpushimctl list` shows them");
    };
    ensure!(parent.up, "{name} is down; bring it up, and check its cable");
    if chosen
        .iter()
        .any(|other| other.attachment.as_ref().map_or(&other.name, |a| &a.parent) == name)
    {
        return Ok(());
    }
    let attachment = match &network.namespace {
        Namespace::Host => None,
        Namespace::New => Some(attach(inputs, parent, &[], chosen)?),
        Namespace::Joined(present) => Some(attach(inputs, parent, present, chosen)?),
    };
    let name = attachment.as_ref().map_or(name, |attachment| &attachment.name).to_owned();
    chosen.push(Chosen { name, attachment, reason: reason.into() });
    Ok(())
}

fn attach(
    inputs: &Inputs,
    parent: &Interface,
    present: &[Interface],
    chosen: &[Chosen],
) -> Result<Attachment> {
    let (config, network, name) = (inputs.config, &inputs.inventory.network, &parent.name);
    const HOST_NETWORK: &str = "use the host's network";
    ensure!(
        parent.ethernet,
        "{name} is not Ethernet, and IPoIB or any other kind cannot have a child link; {HOST_NETWORK}"
    );
    // What [defaults] brings needs no grant.
    if let Some((pod, asked)) = inputs.pod.zip(inputs.request.rdma.as_ref()) {
        pod.require(Permission::Net, asked, config)?;
    }
    let file = config.path.display();
    let Some(listed) = config.network_for(name) else {
        bail!("{name} is not on offer; add it as a [[network]] in {file}, or {HOST_NETWORK}");
    };
    let ipam = match &listed.addresses {
        Addresses::Subnet(subnet) => own_slice(inputs, parent, listed, *subnet)?.ipam(),
        Addresses::Ipam { settings, .. } => settings.clone().into(),
    };
    ensure!(network.may_attach, "only root can attach {name}; {HOST_NETWORK}");
    let wanted = listed.addresses.plugin();
    let plugin = network.plugins.iter().find(|path| path.ends_with(wanted)).with_context(|| {
        format!(
            "the CNI plugin {wanted}, which leases addresses, is not in {}; install it there",
            words::join(config.cni_dirs.iter().map(|dir| dir.display()), ", ")
        )
    })?;
    ensure!(
        wanted != "whereabouts" || inputs.pod.is_some(),
        "whereabouts leases addresses only to pods; give {name} a subnet in {file}, or {HOST_NETWORK}"
    );
    let namespace = inputs.container.bundle.namespace("network").map(|joined| joined.path.clone());
    Ok(Attachment {
        pinned_at: namespace.filter(|path| path.is_absolute() && !path.starts_with("/proc")),
        name: child_name(parent, present, chosen),
        parent: name.clone(),
        mode: listed.mode,
        plugin: plugin.clone(),
        ipam,
        args: inputs.pod.map(Pod::cni_args).unwrap_or_default(),
    })
}

fn own_slice(
    inputs: &Inputs,
    parent: &Interface,
    listed: &Network,
    subnet: Ipv4Net,
) -> Result<Pool> {
    let (name, file) = (&parent.name, inputs.config.path.display());
    let matching = inputs.inventory.network.interfaces.iter().map(|other| &other.name);
    let matching: Vec<_> = matching.filter(|other| listed.interface.matches(other)).collect();
    ensure!(
        matching.len() == 1,
        "\"{}\" in {file} matches {}, which cannot share one subnet; give each its own [[network]]",
        listed.interface,
        words::join(matching, " and ")
    );
    let address = parent.address.with_context(|| {
        format!("{name} has no IPv4 address to number its slice of {subnet} by; give it one")
    })?;
    Pool::for_node(subnet, address).with_context(|| format!("{name} in {file}"))
}

fn child_name(parent: &Interface, present: &[Interface], chosen: &[Chosen]) -> String {
    if let Some(attached) = present.iter().find(|link| link.index == child_index(parent.index)) {
        return attached.name.clone();
    }
    let is_free = |name: &String| {
        // The engine may yet add any ethN.
        let engines = name.strip_prefix("eth").is_some_and(|number| number.parse::<u32>().is_ok());
        !engines
            && !present.iter().any(|link| link.name == *name)
            && !chosen.iter().any(|c| c.name == *name)
    };
    let mut names =
        std::iter::once(parent.name.clone()).chain((0..).map(|n: u32| format!("gs{n}")));
    names.find(is_free).unwrap_or_default()
}

pub(super) fn add(plan: &mut Plan, interfaces: Vec<Chosen>) {
    for Chosen { name, attachment, reason } in interfaces {
        let how = attachment.as_ref().map_or("the host's own".into(), |attachment| {
            let Attachment { mode, parent, ipam, .. } = attachment;
            let source = ipam["ranges"][0][0]["rangeStart"].as_str().or(ipam["type"].as_str());
            format!("{} on {parent}, address from {}", mode.name(), source.unwrap_or_default())
        });
        plan.note(format!("interface {name} ({how})"), reason);
        plan.interfaces.extend(attachment);
    }
}
