//! The kubelet's record of the devices that it has given each container. A pod's author cannot
//! write it, which is true of nothing in the bundle.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::Engine;
use gpushim_cdi::files;
use gpushim_config::{Config, PciAddress};
use prost::Message;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::node::gpu::{Gpu, Vendor};

const MAX_BYTES: u64 = 64 << 20;

/// What one device plugin gave one container.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    pub container: String,
    /// Whose GPUs these are, if they are GPUs.
    pub vendor: Option<Vendor>,
    pub ids: Vec<String>,
    /// What the plugin's reply holds: `NAME=value`, paths and CDI names.
    pub replied: Vec<String>,
}

fn is_uuid(id: &str) -> bool {
    id.starts_with("GPU-") || id.starts_with("MIG-")
}

impl Holding {
    /// Those of its IDs that are NVIDIA's. A shared GPU's ends in the number of the share.
    pub fn uuids(&self) -> impl Iterator<Item = &str> {
        let ids = self.ids.iter().map(|id| id.split_once("::").map_or(&**id, |(id, _)| id));
        ids.filter(|id| is_uuid(id))
    }

    pub fn includes(&self, gpu: &Gpu) -> bool {
        let is_named =
            |id: &String| gpu.facts.mig.is_none() && PciAddress::parse(id) == Some(gpu.facts.pci);
        let is_passed =
            |node: &gpushim_cdi::DeviceNode| self.replied.iter().any(|path| node.path == **path);
        self.uuids().any(|uuid| uuid == gpu.facts.uuid)
            || self.ids.iter().any(is_named)
            || gpu.compute_nodes().all(is_passed)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint<'a> {
    #[serde(borrow)]
    data: Data<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data<'a> {
    // Not defaulted: a record of another shape must fail, and not pass for an empty one.
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    pod_device_entries: Option<Vec<Entry<'a>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry<'a> {
    #[serde(rename = "PodUID")]
    pod_uid: &'a str,
    container_name: &'a str,
    resource_name: &'a str,
    /// By NUMA node.
    #[serde(borrow, rename = "DeviceIDs")]
    device_ids: &'a RawValue,
    alloc_resp: Option<&'a str>,
}

/// The device plugin API's `ContainerAllocateResponse`.
#[derive(Message)]
struct Reply {
    #[prost(map = "string, string", tag = 1)]
    envs: HashMap<String, String>,
    #[prost(message, repeated, tag = 2)]
    mounts: Vec<Named>,
    #[prost(message, repeated, tag = 3)]
    devices: Vec<Named>,
    #[prost(map = "string, string", tag = 4)]
    annotations: HashMap<String, String>,
    #[prost(message, repeated, tag = 5)]
    cdi_devices: Vec<Named>,
}

/// A mount and a device start with their path in the container, and a CDI device with its name.
#[derive(Message)]
struct Named {
    #[prost(string, tag = 1)]
    name: String,
}

fn path(config: &Config) -> PathBuf {
    config.kubernetes.kubelet_dir.join("device-plugins/kubelet_internal_checkpoint")
}

/// Those of every container of the pod. With no record, no plugin has ever given anything.
#[inline(never)]
pub fn holdings(pod_uid: &str, config: &Config) -> Result<Vec<Holding>> {
    let path = path(config);
    let holdings = match files::read(&path, MAX_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        bytes => bytes.map_err(Into::into).and_then(|bytes| parse(&bytes, pod_uid)),
    };
    holdings.with_context(|| {
        format!(
            "cannot tell what the kubelet allocated (restart it, or set kubelet_dir): {}",
            path.display()
        )
    })
}

fn parse(record: &[u8], pod_uid: &str) -> Result<Vec<Holding>> {
    let entries = serde_json::from_slice::<Checkpoint>(record)?.data.pod_device_entries;
    entries.into_iter().flatten().filter(|entry| entry.pod_uid == pod_uid).map(holding).collect()
}

fn holding(entry: Entry) -> Result<Holding> {
    let by_node: HashMap<String, Vec<String>> = serde_json::from_str(entry.device_ids.get())?;
    let ids: Vec<String> = by_node.into_values().flatten().collect();
    let bytes = base64::prelude::BASE64_STANDARD.decode(entry.alloc_resp.unwrap_or_default())?;
    let Reply { envs, mounts, devices, annotations, cdi_devices } = Reply::decode(&*bytes)?;

    // A site can rename its resources, so they are known by what they give.
    let vendor = if ids.iter().any(|id| is_uuid(id)) {
        Some(Vendor::Nvidia)
    } else {
        let is_named = |vendor: &Vendor| entry.resource_name.starts_with(vendor.kind());
        let has_kfd = devices.iter().any(|device| device.name == "/dev/kfd");
        Vendor::ALL.into_iter().find(is_named).or(has_kfd.then_some(Vendor::Amd))
    };
    let listed = annotations.values().chain(envs.values()).flat_map(|list| list.split(','));
    let mut replied: Vec<String> =
        listed.filter(|word| word.contains('/')).map(String::from).collect();
    replied.extend(envs.iter().map(|(name, value)| format!("{name}={}", value.trim())));
    replied.extend([mounts, devices, cdi_devices].into_iter().flatten().map(|named| named.name));
    Ok(Holding { container: entry.container_name.into(), vendor, ids, replied })
}
