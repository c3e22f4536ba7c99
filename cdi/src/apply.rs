//! Applying container edits to a bundle, with the results of the CDI reference library.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::mem;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use oci_spec::runtime as oci;
use serde_json::value::{RawValue, to_raw_value};

use crate::bundle::{Document, Env, Text, text, view};
use crate::{ContainerEdits, DeviceNode, Hook, HookStage, Mount, NetDevice, NodeType};

/// Given no environment, runc hands a hook its own, which by then can be the image's.
const DEFAULT_HOOK_ENV: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl ContainerEdits {
    /// Does no I/O: each device node must have been through `DeviceNode::read_live`.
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

impl Document<'_> {
    /// Adds the groups that the list at `path` lacks. Root's is never added.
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
    let (mut devices, mut rules) =
        (Vec::with_capacity(nodes.len()), Vec::with_capacity(nodes.len()));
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
        devices.push((Cow::from(&node.path), text(&device)?));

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
    let merged = replace_by_path(mem::take(listed), "path", devices).context("linux.devices")?;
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
    let added = mounts
        .iter()
        .map(|mount| Ok((Cow::from(&mount.container_path), text(&oci_mount(mount, idmap))?)));
    let (added, listed) = (added.collect::<Result<_>>()?, bundle.list(&["mounts"])?);
    let mut merged = replace_by_path(mem::take(listed), "destination", added).context("mounts")?;
    merged.sort_by_cached_key(|(destination, _)| depth(destination));
    *listed = merged.into_iter().map(|(_, mount)| mount).collect();
    Ok(())
}

/// An entry of a list, and its path in the container.
type Placed<'path, 'text> = (Cow<'path, Path>, Text<'text>);

/// Appends each added entry, dropping the first earlier one with the same path under `key`.
fn replace_by_path<'path, 'text>(
    existing: Vec<Text<'text>>,
    key: &str,
    added: Vec<Placed<'path, 'text>>,
) -> Result<Vec<Placed<'path, 'text>>> {
    let old = existing.len();
    let mut entries = Vec::with_capacity(old + added.len());
    for entry in existing {
        let path: PathBuf = Document::parse(&entry)?.get(&[key])?;
        entries.push((path.into(), entry));
    }
    entries.extend(added);

    // So a path keeps its last entries: as many as it had, or one.
    let mut room: BTreeMap<&OsStr, usize> = BTreeMap::new();
    entries[..old].iter().for_each(|(path, _)| *room.entry(path.as_os_str()).or_default() += 1);
    let fits = entries.iter().rev().map(|(path, _)| {
        let room = room.entry(path.as_os_str()).or_insert(1);
        mem::replace(room, room.saturating_sub(1)) > 0
    });
    let mut last_first: Vec<bool> = fits.collect();
    entries.retain(|_| last_first.pop() == Some(true));
    Ok(entries)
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
