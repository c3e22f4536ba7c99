//! Calling a CNI IPAM plugin to take and free address leases.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use gpushim_config::Addresses;
use gpushim_core::wire::link::{Attachment, Lease};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::json;

use crate::log::PassOver;
use crate::system::files::{discard, names_in};
use crate::system::{lock, subprocess, trust};

/// This is long because a cluster-wide plugin serves all the pods of a job one after another.
pub const TIMEOUT: Duration = Duration::from_secs(60);

const MAX_CONFIG_BYTES: usize = 64 << 10;
/// An engine shows a hook's error in full, and stores it.
const MAX_MESSAGE_CHARS: usize = 1000;
/// Plugins keep leases by network name. With one name, several interfaces can share a range.
const NETWORK_NAME: &str = "gpushim";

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

/// The error of a plugin that has answered no, as opposed to one that was interrupted.
#[derive(Debug, PartialEq)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Describes a lease without taking it. `data_dir` is where `host-local` is to keep its files.
pub fn new_lease(attachment: &Attachment, container_id: &str, data_dir: &Path) -> Lease {
    let mut ipam = attachment.ipam.clone();
    // host-local's default directory survives a reboot, so the leases that a crash left there would
    // never be freed.
    if ipam["type"] == Addresses::HOST_LOCAL && ipam["dataDir"].is_null() {
        ipam["dataDir"] = data_dir.to_string_lossy().into();
    }
    Lease {
        plugin: attachment.plugin.clone(),
        network: json!({ "cniVersion": "0.4.0", "name": NETWORK_NAME, "ipam": ipam }),
        container_id: container_id.into(),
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
pub fn free(lease: &Lease, deadline: Instant) -> Result<()> {
    let timeout = deadline.saturating_duration_since(Instant::now());
    ensure!(!timeout.is_zero(), "no time is left to call {}", lease.plugin.display());
    call(lease, "DEL", Path::new(""), timeout).map(drop)
}

/// `host-local` creates a lease's file and then writes the holder into it. If it is killed in between,
/// no call frees that address.
pub fn remove_unfinished_leases(data_dir: &Path, deadline: Instant) {
    let dir = data_dir.join(NETWORK_NAME);
    let is_empty = |name: &String| dir.join(name).metadata().is_ok_and(|file| file.len() == 0);
    let mut names = names_in(&dir);
    names.retain(|name| name.parse::<IpAddr>().is_ok() && is_empty(name));
    let timeout = deadline.saturating_duration_since(Instant::now());
    if !names.is_empty()
        && let Some(_lock) = lock::lock(&dir.join("lock"), timeout).pass_over("host-local's lock")
    {
        for name in names.into_iter().filter(is_empty) {
            discard(&dir.join(name));
        }
    }
}

/// The DHCP daemon renews a lease from inside the namespace, which keeps the namespace alive. It also
/// needs the link to give the lease back.
pub fn is_dhcp(lease: &Lease) -> bool {
    lease.network["ipam"]["type"] == "dhcp"
}

fn call(lease: &Lease, verb: &str, namespace: &Path, timeout: Duration) -> Result<Vec<u8>> {
    let refusal = |cause: &str| {
        let cause: String = cause.chars().take(MAX_MESSAGE_CHARS).collect();
        Error::msg(Refusal(format!("{}: {cause}", lease.plugin.display())))
    };
    trust::check(&lease.plugin).map_err(|error| refusal(&format!("cannot be run: {error}")))?;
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
    if input.len() > MAX_CONFIG_BYTES {
        return Err(refusal("the ipam table is over the limit of 64 KiB"));
    }
    let output = subprocess::run(&mut command, &input, timeout)?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    if output.status.code().is_none() {
        bail!("{} ended with {}", lease.plugin.display(), output.status);
    }
    let (cause, details) = match serde_json::from_slice(&output.stdout) {
        Ok(PluginError { msg, details }) => (msg, details.unwrap_or_default()),
        Err(_) => (output.status.to_string(), String::from_utf8_lossy(&output.stderr).into()),
    };
    match details.trim() {
        "" => Err(refusal(&cause)),
        details => Err(refusal(&format!("{cause}: {details}"))),
    }
}
