//! The host interfaces that the container gets.

use anyhow::{Context, Result, bail, ensure};
use gpushim_config::{Addresses, Net, Network, words};
use ipnet::Ipv4Net;

use super::draft::Draft;
use super::pool::Pool;
use super::rdma;
use crate::facts::network::{Interface, Namespace};
use crate::facts::rdma::LinkLayer;
use crate::wire::link::{Attachment, child_index};

const USE_HOST_NETWORK: &str = "use the host's network";

pub struct Chosen {
    /// The interface's name in the container.
    pub name: String,
    /// `None` in the host's network namespace, which has the interface already.
    attachment: Option<Attachment>,
    reason: String,
}

/// The interfaces that were asked for, or else those that `devices` cannot work without.
pub fn choose(draft: &Draft, devices: &[rdma::Chosen]) -> Result<Vec<Chosen>> {
    let asked = draft.request.net.as_ref();
    if let Some(asked) = asked {
        if asked.value != Net::Nearest {
            return choose_named(draft);
        }
        ensure!(
            !devices.is_empty(),
            "{asked}: this needs an RDMA device, and the container has none; add \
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
            let name = port.interface.as_deref().context("the port has no interface");
            if let Err(error) = name.and_then(|name| choose_one(draft, name, &reason, &mut chosen))
            {
                bail!("{reason}: {error:#}; or set gpushim/net=none if something else provides it");
            }
        }
    }
    Ok(chosen)
}

/// The interfaces that `gpushim/net` lists by name.
pub fn choose_named(draft: &Draft) -> Result<Vec<Chosen>> {
    let mut chosen = Vec::new();
    if let Some(asked) = &draft.request.net
        && let Net::Named(names) = &asked.value
    {
        for name in names {
            choose_one(draft, name, &asked.origin, &mut chosen)
                .with_context(|| asked.to_string())?;
        }
    }
    Ok(chosen)
}

pub fn add(draft: &mut Draft, interfaces: Vec<Chosen>) {
    for Chosen { name, attachment, reason } in interfaces {
        let how = match &attachment {
            None => "the host's".into(),
            Some(Attachment { mode, parent, ipam, .. }) => {
                let source = ipam["ranges"][0][0]["rangeStart"].as_str().or(ipam["type"].as_str());
                format!("{} on {parent}, address from {}", mode.name(), source.unwrap_or_default())
            }
        };
        draft.note(format!("interface {name} ({how})"), reason);
        draft.plan.interfaces.extend(attachment);
    }
}

/// Adds the host's interface `name` to `chosen`, unless it is there already.
fn choose_one(draft: &Draft, name: &str, reason: &str, chosen: &mut Vec<Chosen>) -> Result<()> {
    let network = draft.facts.network()?;
    let Some(parent) = network.interfaces.iter().find(|interface| interface.name == name) else {
        let names = network.interfaces.iter().map(|interface| interface.name.as_str());
        let suggestion = words::suggestion(name, ["nearest", "none"].into_iter().chain(names));
        bail!("this host has no interface {name:?}; {suggestion}`gpushimctl list` shows them");
    };
    ensure!(parent.up, "{name} is down; bring it up, and check its cable");
    let is_same_parent =
        |other: &Chosen| other.attachment.as_ref().map_or(&other.name, |a| &a.parent) == name;
    if chosen.iter().any(is_same_parent) {
        return Ok(());
    }
    let attachment = match &network.namespace {
        Namespace::Host => None,
        Namespace::New => Some(attachment(draft, parent, child_name(parent, &[], chosen))?),
        Namespace::Joined(present) => {
            Some(attachment(draft, parent, child_name(parent, present, chosen))?)
        }
    };
    let name = attachment.as_ref().map_or(name, |attachment| &attachment.name).to_owned();
    chosen.push(Chosen { name, attachment, reason: reason.into() });
    Ok(())
}

fn attachment(draft: &Draft, parent: &Interface, child_name: String) -> Result<Attachment> {
    let (config, network, pod) = (draft.config, draft.facts.network()?, draft.admitted.pod());
    let (name, file) = (&parent.name, config.path.display());
    ensure!(
        parent.ethernet,
        "{name} is not Ethernet, so it cannot have a macvlan or ipvlan child; {USE_HOST_NETWORK}"
    );
    draft.admitted.check_may_attach(config)?;
    let Some(offer) = config.network_for(name) else {
        bail!("{name} is not listed; add it as a [[network]] in {file}, or {USE_HOST_NETWORK}");
    };
    let ipam = match &offer.addresses {
        Addresses::Subnet(subnet) => pool_for(draft, parent, offer, *subnet)?.ipam(),
        Addresses::Ipam { settings, .. } => settings.clone().into(),
    };
    ensure!(network.may_attach, "only root can attach {name}; {USE_HOST_NETWORK}");
    let wanted = offer.addresses.plugin();
    let plugin = network.plugins.iter().find(|path| path.ends_with(wanted)).with_context(|| {
        format!(
            "the CNI plugin {wanted}, which leases addresses, is not in {}; install it there",
            words::join(config.cni_dirs.iter().map(|dir| dir.display()), ", ")
        )
    })?;
    ensure!(
        wanted != "whereabouts" || pod.is_some(),
        "whereabouts leases addresses only to pods; give {name} a subnet in {file}, or {USE_HOST_NETWORK}"
    );
    let namespace = draft.container.bundle.namespace("network").map(|joined| joined.path.clone());
    Ok(Attachment {
        // A path in /proc lives only as long as its process, so it does not keep the namespace
        // alive.
        pinned_at: namespace.filter(|path| path.is_absolute() && !path.starts_with("/proc")),
        name: child_name,
        parent: name.clone(),
        mode: offer.mode,
        plugin: plugin.clone(),
        ipam,
        args: pod.map(|pod| pod.identity.cni_args()).unwrap_or_default(),
    })
}

fn pool_for(draft: &Draft, parent: &Interface, offer: &Network, subnet: Ipv4Net) -> Result<Pool> {
    let (name, file) = (&parent.name, draft.config.path.display());
    let names = draft.facts.network()?.interfaces.iter().map(|other| &other.name);
    let matching: Vec<_> = names.filter(|other| offer.interface.matches(other)).collect();
    ensure!(
        matching.len() == 1,
        "\"{}\" in {file} matches {}, which cannot share one subnet; use one [[network]] for each",
        offer.interface,
        words::join(matching, " and ")
    );
    let address = parent.address.with_context(|| {
        format!("{name} needs an IPv4 address, which selects this host's slice of {subnet}")
    })?;
    Pool::for_host(subnet, address).with_context(|| format!("{name} in {file}"))
}

/// A child link keeps its parent's name if that is free in the container, and is `gsN` otherwise.
/// `present` are the links that the container's namespace has already.
fn child_name(parent: &Interface, present: &[Interface], chosen: &[Chosen]) -> String {
    if let Some(attached) = present.iter().find(|link| link.index == child_index(parent.index)) {
        return attached.name.clone();
    }
    let is_free = |name: &String| {
        // The engine may still add an interface named ethN.
        let is_reserved = name.strip_prefix("eth").is_some_and(|n| n.parse::<u32>().is_ok());
        !is_reserved
            && !present.iter().any(|link| link.name == *name)
            && !chosen.iter().any(|other| other.name == *name)
    };
    let mut names =
        std::iter::once(parent.name.clone()).chain((0..).map(|n: u32| format!("gs{n}")));
    names.find(is_free).unwrap_or_default()
}
