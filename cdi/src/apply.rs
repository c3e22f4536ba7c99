//! Applying container edits to a bundle, with the same results as the CDI reference library.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use oci_spec::runtime as oci;
use serde_json::value::{RawValue, to_raw_value};

use crate::bundle::{Document, Env, view};
use crate::spec::{ContainerEdits, DeviceNode, Hook, HookStage, Mount, NetDevice, NodeType};

/// A hook with no `env` would inherit runc's environment, which by then can be the image's.
pub const DEFAULT_HOOK_ENV: &str =
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl ContainerEdits {
    /// Each device node must already have its type and numbers, as nothing is read from the host.
    pub fn apply(&self, bundle: &mut Document) -> Result<()> {
        if !self.env.is_empty() {
            let mut env: Env = bundle.get(&["process", "env"])?;
            env.set_all(&self.env);
            bundle.set(&["process", "env"], &env)?;
        }
        add_device_nodes(bundle, &self.device_nodes)?;
        add_net_devices(bundle, &self.net_devices)?;
        add_mounts(bundle, &self.mounts)?;
        for stage in HookStage::ALL {
            let hooks = self.hooks.iter().filter(|hook| hook.hook_name == stage);
            bundle.extend(&["hooks", stage.key()], hooks.map(oci_hook))?;
        }
        if let Some(rdt) = &self.intel_rdt {
            bundle.set(&["linux", "intelRdt"], rdt)?;
        }
        bundle.add_groups(&["process", "user", "additionalGids"], &self.additional_gids)
    }
}

impl Document {
    /// Adds the groups that the list at `path` lacks. Group 0 is never added.
    pub fn add_groups(&mut self, path: &[&str], groups: &[u32]) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        let mut present: HashSet<u32> = self.get(path)?;
        self.extend(path, groups.iter().filter(|gid| **gid != 0 && present.insert(**gid)))
    }
}

fn add_device_nodes(bundle: &mut Document, nodes: &[DeviceNode]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let user: view::User = bundle.get(&["process", "user"])?;
    let mut devices = Vec::new();
    let mut rules = Vec::new();
    for node in nodes {
        let node_type = match node.node_type.context("a device node has no type")? {
            NodeType::Block => oci::LinuxDeviceType::B,
            NodeType::Char => oci::LinuxDeviceType::C,
            NodeType::Unbuffered => oci::LinuxDeviceType::U,
            NodeType::Fifo => oci::LinuxDeviceType::P,
        };
        let mut device = oci::LinuxDevice::default();
        device
            .set_path(node.path.clone())
            .set_typ(node_type)
            .set_major(node.major)
            .set_minor(node.minor)
            .set_file_mode(node.file_mode)
            .set_uid(node.uid.or(Some(user.uid).filter(|uid| *uid > 0)))
            .set_gid(node.gid.or(Some(user.gid).filter(|gid| *gid > 0)));
        devices.push((node.path.clone(), to_raw_value(&device)?));

        if matches!(node_type, oci::LinuxDeviceType::B | oci::LinuxDeviceType::C) {
            let access = match node.permissions.as_str() {
                "" => "rwm",
                "none" => "",
                letters => letters,
            };
            let rule = oci::LinuxDeviceCgroupBuilder::default().allow(true).typ(node_type);
            rules.push(rule.major(node.major).minor(node.minor).access(access).build()?);
        }
    }
    let listed = bundle.list(&["linux", "devices"])?;
    let merged = replace_by_path(listed, "path", devices).context("linux.devices")?;
    *listed = merged.into_iter().map(|(_, device)| device).collect();
    bundle.extend(&["linux", "resources", "devices"], rules)
}

fn add_net_devices(bundle: &mut Document, devices: &[NetDevice]) -> Result<()> {
    if devices.is_empty() {
        return Ok(());
    }
    let path = ["linux", "netDevices"];
    let mut listed: IndexMap<String, Box<RawValue>> = bundle.get(&path)?;
    for device in devices {
        let moved = oci::LinuxNetDeviceBuilder::default().name(&device.name).build()?;
        listed.insert(device.host_interface_name.clone(), to_raw_value(&moved)?);
    }
    bundle.set(&path, &listed)
}

fn add_mounts(bundle: &mut Document, mounts: &[Mount]) -> Result<()> {
    if mounts.is_empty() {
        return Ok(());
    }
    let namespaces: Vec<view::Namespace> = bundle.get(&["linux", "namespaces"])?;
    let idmap = namespaces.iter().any(|namespace| namespace.kind == "user");
    let mut added = Vec::new();
    for mount in mounts {
        added.push((mount.container_path.clone(), to_raw_value(&oci_mount(mount, idmap))?));
    }
    let listed = bundle.list(&["mounts"])?;
    let mut merged = replace_by_path(listed, "destination", added).context("mounts")?;
    merged.sort_by_cached_key(|(destination, _)| depth(destination));
    *listed = merged.into_iter().map(|(_, mount)| mount).collect();
    Ok(())
}

/// An entry of a list in the bundle, with its path in the container.
type Entry = (PathBuf, Box<RawValue>);

/// Appends each added entry, and removes the first earlier entry that has the same path. `key` is
/// the field that holds the path.
fn replace_by_path(existing: &[Box<RawValue>], key: &str, added: Vec<Entry>) -> Result<Vec<Entry>> {
    let mut entries: Vec<Option<Entry>> = Vec::new();
    // The indices of the entries that remain for each path, oldest first.
    let mut by_path: HashMap<OsString, VecDeque<usize>> = HashMap::new();
    for entry in existing {
        let path: PathBuf = Document::parse(entry.get())?.get(&[key])?;
        by_path.entry(path.clone().into()).or_default().push_back(entries.len());
        entries.push(Some((path, entry.clone())));
    }
    for (path, entry) in added {
        let indices = by_path.entry(path.clone().into()).or_default();
        if let Some(replaced) = indices.pop_front() {
            entries[replaced] = None;
        }
        indices.push_back(entries.len());
        entries.push(Some((path, entry)));
    }
    Ok(entries.into_iter().flatten().collect())
}

/// The number of slashes in the cleaned path.
fn depth(path: &Path) -> usize {
    let names = path.components().fold(0usize, |names, component| match component {
        Component::Normal(_) => names + 1,
        Component::ParentDir => names.saturating_sub(1),
        _ => names,
    });
    if path.has_root() { names.max(1) } else { names.saturating_sub(1) }
}

fn oci_mount(mount: &Mount, idmap: bool) -> oci::Mount {
    let mut options = mount.options.clone();
    if idmap
        && !mount.never_idmapped
        && !options.iter().any(|option| option == "idmap" || option == "ridmap")
    {
        let by_option = options.iter().rev().find_map(|option| match option.as_str() {
            "bind" => Some("idmap"),
            "rbind" => Some("ridmap"),
            _ => None,
        });
        let by_type = (mount.fs_type.as_deref() == Some("bind")).then_some("idmap");
        options.extend(by_option.or(by_type).map(String::from));
    }
    let mut entry = oci::Mount::default();
    entry
        .set_destination(mount.container_path.clone())
        .set_source(Some(mount.host_path.clone()))
        .set_typ(mount.fs_type.clone())
        .set_options(Some(options).filter(|options| !options.is_empty()));
    entry
}

fn oci_hook(hook: &Hook) -> oci::Hook {
    let env = if hook.env.is_empty() { vec![DEFAULT_HOOK_ENV.into()] } else { hook.env.clone() };
    let mut entry = oci::Hook::default();
    entry
        .set_path(hook.path.clone())
        .set_args(Some(hook.args.clone()).filter(|args| !args.is_empty()))
        .set_env(Some(env))
        .set_timeout(hook.timeout);
    entry
}
