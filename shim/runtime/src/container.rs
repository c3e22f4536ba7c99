//! The container that is being created, and who is creating it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::bundle::view::{Device, DeviceRule};
use gpushim_cdi::bundle::{Bundle, Env, MAX_CONFIG_BYTES, View};
use gpushim_cdi::{DeviceNode, files};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::hook::toolkit;
use crate::node::gpu::Vendor;
use crate::node::in_user_namespace;
use crate::request;

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub bundle: View,
    /// The bundle's folder.
    pub dir: PathBuf,
    /// The root filesystem, as an absolute path on the host.
    pub root: PathBuf,
    /// The environment that we were started with. Unlike the bundle's, none of it is the image's.
    pub caller_env: Env,
    /// Its user and group IDs are not the host's.
    pub remapped: bool,
    /// enroot starts it, with no OCI runtime, and `bundle` only describes it.
    pub under_enroot: bool,
}

impl Container {
    pub fn new(bundle: View, bundle_dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(bundle_dir)?;
        let root = dir.join(&bundle.root.path);
        let remapped = bundle.namespace("user").is_some() || in_user_namespace();
        Ok(Self { bundle, dir, root, caller_env: caller_env(), remapped, under_enroot: false })
    }

    /// Reads the configuration at `path`. `None` is one that asks for nothing in a form that we
    /// cannot read, and that a runtime might: that is the runtime's to judge.
    pub fn open(bundle_dir: &Path, path: &Path) -> Result<Option<(Self, Bundle)>> {
        let context = || format!("cannot read the bundle's {}", path.display());
        let bytes = files::read(path, MAX_CONFIG_BYTES).with_context(context)?;
        let mut view = match View::parse(&bytes) {
            Err(_) if is_json_object(&bytes) && !request::may_ask(&bytes, &caller_env()) => {
                return Ok(None);
            }
            view => view.with_context(context)?,
        };
        let bundle = Bundle::new(path, bytes, &mut view).with_context(context)?;
        Ok(Some((Self::new(view, bundle_dir)?, bundle)))
    }

    /// The character devices that the bundle gives by name: listed, with an allow rule of their
    /// own. A privileged container's nodes, under one rule for everything, are not among them.
    pub fn given_devices(&self) -> impl Iterator<Item = &Device> {
        self.bundle.linux.devices.iter().filter(|device| {
            let own_rule = |rule: &DeviceRule| {
                rule.allow && (rule.major, rule.minor) == (Some(device.major), Some(device.minor))
            };
            device.kind == "c"
                && self.rules_for(device.major, device.minor).any(own_rule)
                && self.cgroup_allows(device.major, device.minor)
        })
    }

    pub fn was_given(&self, node: &DeviceNode) -> bool {
        self.given_devices().any(|device| is_same(device, node))
    }

    /// The vendor of the GPUs that the engine has given the container, if it has given any.
    pub fn own_gpu_vendor(&self) -> Option<Vendor> {
        Vendor::of_nodes(self.given_devices().map(|node| (&node.path, node.major, node.minor)))
    }

    /// Under Pyxis every task of a step joins the container that was built for the first.
    pub fn is_shared_by_tasks(&self) -> bool {
        self.under_enroot && self.caller_env.get("PYXIS_VERSION").is_some()
    }

    /// The engine lets it open every device of the node.
    pub fn is_privileged(&self) -> bool {
        let for_everything = |rule: &&DeviceRule| {
            ["", "a"].contains(&&*rule.kind) && rule.major.is_none_or(|n| n == -1)
        };
        let last = self.bundle.linux.resources.devices.iter().rfind(for_everything);
        last.is_some_and(|rule| rule.allow && rule.access.contains('w'))
    }

    pub fn calls_toolkit_hook(&self) -> bool {
        self.bundle.hooks.prestart.iter().any(|hook| toolkit::is_hook(&hook.path))
    }

    pub fn has_private_dev(&self) -> bool {
        self.bundle.mount_at("/dev").is_some_and(|dev| dev.is_new_tmpfs())
    }

    /// What NVIDIA's toolkit calls privileged.
    pub fn is_admin(&self) -> bool {
        self.bundle.process.capabilities.bounding.iter().any(|name| name == "CAP_SYS_ADMIN")
    }

    /// Whether the bundle, as the engine made it, lets the container open this host node.
    pub fn can_open(&self, node: &DeviceNode) -> bool {
        let listed = self.bundle.linux.devices.iter().any(|device| is_same(device, node));
        let mounted = self.bundle.mounts.iter().any(|mount| {
            let below = node.on_host().strip_prefix(&mount.source);
            mount.is_bind() && below.is_ok_and(|below| mount.destination.join(below) == node.path)
        });
        (listed || mounted) && self.cgroup_allows(node.major, node.minor)
    }

    fn rules_for(&self, major: i64, minor: i64) -> impl Iterator<Item = &DeviceRule> {
        let covers = |number: Option<i64>, wanted| number.is_none_or(|n| n == -1 || n == wanted);
        self.bundle.linux.resources.devices.iter().filter(move |rule| {
            rule.kind != "b" && covers(rule.major, major) && covers(rule.minor, minor)
        })
    }

    /// With no rules at all, as under a rootless engine, the caller's own cgroup decides.
    fn cgroup_allows(&self, major: i64, minor: i64) -> bool {
        let allows = |access: char| {
            let rules = self.rules_for(major, minor);
            let last = rules.filter(|rule| rule.access.contains(access)).last();
            last.is_some_and(|rule| rule.allow)
        };
        self.bundle.linux.resources.devices.is_empty() || allows('r') && allows('w')
    }
}

pub fn is_same(device: &Device, node: &DeviceNode) -> bool {
    device.kind == "c" && (device.major, device.minor) == (node.major, node.minor)
}

fn caller_env() -> Env {
    let entry = |(name, value): (OsString, OsString)| {
        [name.to_string_lossy(), value.to_string_lossy()].join("=")
    };
    Env(std::env::vars_os().map(entry).collect())
}

/// As Go reads it: the first value counts, and strings need not be UTF-8.
fn is_json_object(bytes: &[u8]) -> bool {
    bytes.trim_ascii_start().starts_with(b"{")
        && IgnoredAny::deserialize(&mut serde_json::Deserializer::from_slice(bytes)).is_ok()
}
