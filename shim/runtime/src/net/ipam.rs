//! Address leases, kept by the CNI `host-local` plugin.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Attachment;
use crate::subprocess;

pub const HOST_LOCAL: &str = "host-local";
const PATIENCE: Duration = Duration::from_secs(20);

/// One call's inputs. CNI wants the same ones to release a lease as to take it, so they are stored.
#[derive(Debug, Deserialize, Serialize)]
pub struct Lease {
    plugin: PathBuf,
    network: Value,
    holder: String,
    interface: String,
}

#[derive(Deserialize)]
struct Granted {
    ips: Vec<GrantedAddress>,
}

#[derive(Deserialize)]
struct GrantedAddress {
    address: Ipv4Net,
}

#[derive(Deserialize)]
struct Refused {
    msg: String,
}

impl Lease {
    pub fn new(attachment: &Attachment, holder: String, data_dir: &Path) -> Self {
        let subnet = attachment.pool.subnet;
        let (first, last) = attachment.pool.range();
        let network = json!({
            "cniVersion": "0.4.0",
            // The plugin keeps leases by this name, so interfaces that share a subnet share them.
            "name": format!("gpushim-{}", subnet.network()),
            "ipam": {
                "type": HOST_LOCAL,
                "dataDir": data_dir.to_string_lossy(),
                "ranges": [[{ "subnet": subnet, "rangeStart": first, "rangeEnd": last }]],
            },
        });
        Self {
            plugin: attachment.plugin.clone(),
            network,
            holder,
            interface: attachment.name.clone(),
        }
    }

    pub fn take(&self, namespace: &Path) -> Result<Ipv4Net> {
        let granted: Granted = serde_json::from_slice(&self.call("ADD", namespace)?)?;
        Ok(granted.ips.first().context("the plugin gave no address")?.address)
    }

    /// Succeeds also where the lease was never taken.
    pub fn free(&self) -> Result<()> {
        self.call("DEL", Path::new("")).map(drop)
    }

    fn call(&self, verb: &str, namespace: &Path) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.plugin);
        command
            .env_clear()
            .current_dir("/")
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", &self.holder)
            .env("CNI_IFNAME", &self.interface)
            .env("CNI_NETNS", namespace)
            .env("CNI_PATH", self.plugin.parent().unwrap_or(Path::new("/")));
        let output = subprocess::run(&mut command, &serde_json::to_vec(&self.network)?, PATIENCE)?;
        if !output.status.success() {
            let refused = serde_json::from_slice(&output.stdout);
            let cause = refused.map_or(output.status.to_string(), |refused: Refused| refused.msg);
            bail!("{}: {cause}", self.plugin.display());
        }
        Ok(output.stdout)
    }
}
