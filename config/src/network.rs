//! `[[network]]`: a host interface on which containers may have a macvlan or ipvlan link.

use anyhow::{Context, Error, Result, bail, ensure};
use ipnet::Ipv4Net;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::glob::Glob;
use crate::values::LinkMode;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "NetworkEntry")]
pub struct Network {
    pub interface: Glob,
    pub mode: LinkMode,
    pub addresses: Addresses,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Addresses {
    /// Each host leases addresses from a different slice of this subnet.
    Subnet(Ipv4Net),
    /// A CNI IPAM plugin, and the whole `ipam` object that it is given.
    Ipam { plugin: String, settings: Map<String, Value> },
}

/// A `[[network]]` entry as it is written, before its keys are checked against each other.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkEntry {
    interface: Glob,
    #[serde(default)]
    mode: LinkMode,
    subnet: Option<String>,
    ipam: Option<Map<String, Value>>,
}

impl TryFrom<NetworkEntry> for Network {
    type Error = Error;

    fn try_from(NetworkEntry { interface, mode, subnet, ipam }: NetworkEntry) -> Result<Self> {
        let addresses = match (subnet, ipam) {
            (Some(text), None) => Addresses::Subnet(parse_subnet(&text)?),
            (None, Some(mut settings)) => {
                let plugin =
                    settings.get("type").and_then(Value::as_str).map(|name| name.trim().to_owned());
                let plugin = plugin.filter(|name| !name.is_empty() && !name.contains('/'));
                let plugin =
                    plugin.context("ipam needs a type: the name of a plugin in cni_dirs")?;
                settings.insert("type".into(), plugin.clone().into());
                Addresses::Ipam { plugin, settings }
            }
            _ => bail!("the [[network]] of {interface} needs either subnet or ipam"),
        };
        Ok(Self { interface, mode, addresses })
    }
}

impl Addresses {
    pub const HOST_LOCAL: &str = "host-local";

    /// The CNI plugin that keeps the leases.
    pub fn plugin(&self) -> &str {
        match self {
            Self::Subnet(_) => Self::HOST_LOCAL,
            Self::Ipam { plugin, .. } => plugin,
        }
    }
}

fn parse_subnet(text: &str) -> Result<Ipv4Net> {
    let Ok(subnet) = text.trim().parse::<Ipv4Net>() else {
        bail!("subnet {text:?} is not an IPv4 network such as \"10.200.0.0/16\"");
    };
    ensure!(
        subnet == subnet.trunc(),
        "subnet {subnet} has host bits set; write \"{}\"",
        subnet.trunc()
    );
    Ok(subnet)
}
