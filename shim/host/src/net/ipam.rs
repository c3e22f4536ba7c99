//! Calling a CNI IPAM plugin to take and free address leases.

use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpushim_config::Addresses;
use gpushim_core::wire::link::{Attachment, Lease};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::json;

use crate::system::subprocess;

/// This is long because a cluster-wide plugin serves all the pods of a job one after another.
pub const TIMEOUT: Duration = Duration::from_secs(60);

const MAX_CONFIG_BYTES: usize = 64 << 10;

/// The plugin's result.
#[derive(Deserialize)]
pub struct Leased {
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
struct PluginError {
    msg: String,
    details: Option<String>,
}

/// Describes a lease without taking it. `data_dir` is where `host-local` is to keep its files.
pub fn new_lease(attachment: &Attachment, container_id: String, data_dir: &Path) -> Lease {
    let mut ipam = attachment.ipam.clone();
    // host-local's default directory survives a reboot, so the leases that a crash left there would
    // never be freed.
    if ipam["type"] == Addresses::HOST_LOCAL && ipam["dataDir"].is_null() {
        ipam["dataDir"] = data_dir.to_string_lossy().into();
    }
    Lease {
        plugin: attachment.plugin.clone(),
        // Plugins keep leases by network name. With one name, several interfaces can share a range.
        network: json!({ "cniVersion": "0.4.0", "name": "gpushim", "ipam": ipam }),
        container_id,
        interface: attachment.name.clone(),
        args: attachment.args.clone(),
    }
}

pub fn take(lease: &Lease, namespace: &Path) -> Result<Leased> {
    let plugin = lease.plugin.display();
    let leased: Leased = serde_json::from_slice(&call(lease, "ADD", namespace, TIMEOUT)?)
        .with_context(|| format!("{plugin} gave no CNI result"))?;
    ensure!(!leased.ips.is_empty(), "{plugin} gave no address");
    Ok(leased)
}

/// This also succeeds for a lease that was never taken.
pub fn free(lease: &Lease, timeout: Duration) -> Result<()> {
    call(lease, "DEL", Path::new(""), timeout).map(drop)
}

/// The DHCP daemon renews a lease from inside the namespace, which keeps the namespace alive. It also
/// needs the link to give the lease back.
pub fn is_dhcp(lease: &Lease) -> bool {
    lease.network["ipam"]["type"] == "dhcp"
}

fn call(lease: &Lease, verb: &str, namespace: &Path, timeout: Duration) -> Result<Vec<u8>> {
    let mut command = Command::new(&lease.plugin);
    command
        .env_clear()
        .current_dir("/")
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("CNI_ARGS", &lease.args)
        .env("CNI_COMMAND", verb)
        .env("CNI_CONTAINERID", &lease.container_id)
        .env("CNI_IFNAME", &lease.interface)
        .env("CNI_NETNS", namespace)
        .env("CNI_PATH", lease.plugin.parent().unwrap_or(Path::new("/")));
    let input = serde_json::to_vec(&lease.network)?;
    ensure!(input.len() <= MAX_CONFIG_BYTES, "the ipam table is over the limit of 64 KiB");
    let output = subprocess::run(&mut command, &input, timeout)?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let (cause, details) = match serde_json::from_slice(&output.stdout) {
        Ok(PluginError { msg, details }) => (msg, details.unwrap_or_default()),
        Err(_) => (output.status.to_string(), String::from_utf8_lossy(&output.stderr).into()),
    };
    match details.trim() {
        "" => bail!("{}: {cause}", lease.plugin.display()),
        details => bail!("{}: {cause}: {details}", lease.plugin.display()),
    }
}
