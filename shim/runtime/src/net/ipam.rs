//! Address leases, kept by a CNI IPAM plugin.

use std::net::IpAddr;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpushim_config::{Addresses, words};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Attachment;
use crate::subprocess;

/// A cluster-wide plugin takes turns with every other pod of a job.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// One call's inputs. CNI wants the same ones to release a lease as to take it, so they are stored.
#[derive(Debug, Deserialize, Serialize)]
pub struct Lease {
    plugin: PathBuf,
    network: Value,
    holder: String,
    interface: String,
    args: String,
}

#[derive(Deserialize)]
pub struct Granted {
    #[serde(default)]
    pub ips: Vec<Address>,
    #[serde(default)]
    pub routes: Vec<Route>,
}

#[derive(Deserialize)]
pub struct Address {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

#[derive(Deserialize)]
pub struct Route {
    pub dst: IpNet,
    pub gw: Option<IpAddr>,
}

#[derive(Deserialize)]
struct Refused {
    msg: String,
    details: Option<String>,
}

impl Lease {
    pub fn new(attachment: &Attachment, holder: String, data_dir: &Path) -> Self {
        let mut ipam = attachment.ipam.clone();
        // Its default folder outlives a crash of the node, and nothing would free the leases in it.
        if ipam["type"] == Addresses::HOST_LOCAL && ipam["dataDir"].is_null() {
            ipam["dataDir"] = data_dir.to_string_lossy().into();
        }
        // Plugins keep leases by the name, so with one name interfaces can share a range.
        let network = json!({ "cniVersion": "0.4.0", "name": "gpushim", "ipam": ipam });
        Self {
            plugin: attachment.plugin.clone(),
            network,
            holder,
            interface: attachment.name.clone(),
            args: attachment.args.clone(),
        }
    }

    pub fn take(&self, namespace: &Path) -> Result<Granted> {
        let granted: Granted = serde_json::from_slice(&self.call("ADD", namespace, PATIENCE)?)
            .with_context(|| format!("{} gave no CNI result", self.plugin.display()))?;
        ensure!(!granted.ips.is_empty(), "{} gave no address", self.plugin.display());
        Ok(granted)
    }

    /// The DHCP daemon renews a lease from inside the namespace, and gives it back over the link.
    pub fn is_held_from_inside(&self) -> bool {
        self.network["ipam"]["type"] == "dhcp"
    }

    /// Succeeds also where the lease was never taken.
    pub fn free(&self, patience: Duration) -> Result<()> {
        self.call("DEL", Path::new(""), patience).map(drop)
    }

    fn call(&self, verb: &str, namespace: &Path, patience: Duration) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.plugin);
        command
            .env_clear()
            .current_dir("/")
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("CNI_ARGS", &self.args)
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.holder)
            .env("CNI_IFNAME", &self.interface)
            .env("CNI_NETNS", namespace)
            .env("CNI_PATH", self.plugin.parent().unwrap_or(Path::new("/")));
        let output = subprocess::run(&mut command, &serde_json::to_vec(&self.network)?, patience)?;
        if !output.status.success() {
            let (cause, details) = match serde_json::from_slice(&output.stdout) {
                Ok(Refused { msg, details }) => (msg, details.unwrap_or_default()),
                Err(_) => {
                    (output.status.to_string(), String::from_utf8_lossy(&output.stderr).into())
                }
            };
            let details = Some(details.trim()).filter(|details| !details.is_empty());
            bail!(
                "{}: {}",
                self.plugin.display(),
                words::join([&*cause].into_iter().chain(details), ": ")
            );
        }
        Ok(output.stdout)
    }
}
