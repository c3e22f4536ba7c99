//! The devices that a bundle lists, and those that its cgroup rules let it open.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpushim_cdi::DeviceNode;
use gpushim_cdi::bundle::view::{DeviceRule, Linux};

use super::Container;
use crate::node::gpu::Vendor;

/// A major and a minor.
type Numbers = (i64, i64);
/// In a rule, it stands for every number.
const ANY: i64 = -1;

/// An index of the character devices, as a plan asks about each node of the machine.
#[derive(Clone, Debug, Default)]
pub(super) struct Devices {
    listed: BTreeMap<Numbers, Vec<PathBuf>>,
    rules: BTreeMap<Numbers, Verdict>,
    /// As under a rootless engine, where the caller's own cgroup decides.
    unruled: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Verdict {
    /// For reading and for writing: the place of the last rule on it, and whether that allows it.
    last: [Option<(usize, bool)>; 2],
    ever_allowed: bool,
}

impl Devices {
    pub fn of(linux: &Linux) -> Self {
        let rules = &linux.resources.devices;
        let mut devices = Self { unruled: rules.is_empty(), ..Self::default() };
        for device in linux.devices.iter().filter(|device| device.kind == "c") {
            let paths = devices.listed.entry((device.major, device.minor)).or_default();
            paths.push(device.path.clone());
        }
        for (place, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.kind != "b") {
            let numbers = (rule.major.unwrap_or(ANY), rule.minor.unwrap_or(ANY));
            let verdict = devices.rules.entry(numbers).or_default();
            verdict.ever_allowed |= rule.allow;
            for (last, access) in verdict.last.iter_mut().zip(['r', 'w']) {
                *last = rule.access.contains(access).then_some((place, rule.allow)).or(*last);
            }
        }
        devices
    }

    fn allows(&self, (major, minor): Numbers) -> bool {
        let covering = [(major, minor), (major, ANY), (ANY, minor), (ANY, ANY)];
        let allows = |access: usize| {
            let rules = covering.iter().filter_map(|numbers| self.rules.get(numbers)?.last[access]);
            rules.max().is_some_and(|(_, allow)| allow)
        };
        self.unruled || allows(0) && allows(1)
    }

    /// The paths at which the bundle gives a device by name: listed, with an allow rule of its own.
    /// A privileged container's nodes, under one rule for everything, are not given so.
    fn given_at(&self, numbers: Numbers) -> &[PathBuf] {
        let has_own_rule = || self.rules.get(&numbers).is_some_and(|rule| rule.ever_allowed);
        let paths = self.listed.get(&numbers).filter(|_| has_own_rule() && self.allows(numbers));
        paths.map_or(&[], Vec::as_slice)
    }
}

impl Container {
    fn devices(&self) -> &Devices {
        self.devices.get_or_init(|| Devices::of(&self.bundle.linux))
    }

    /// Under any path.
    pub fn was_given(&self, node: &DeviceNode) -> bool {
        !self.devices().given_at((node.major, node.minor)).is_empty()
    }

    pub fn was_given_in_place(&self, node: &DeviceNode) -> bool {
        self.devices().given_at((node.major, node.minor)).contains(&node.path)
    }

    /// The vendor of the GPUs that the engine has given the container, if it has given any.
    pub fn own_gpu_vendor(&self) -> Option<Vendor> {
        let devices = self.devices();
        Vendor::of_nodes(devices.listed.keys().flat_map(|&(major, minor)| {
            devices.given_at((major, minor)).iter().map(move |path| (path, major, minor))
        }))
    }

    /// The engine lets it open every device of the node.
    pub fn is_privileged(&self) -> bool {
        let for_everything = |rule: &&DeviceRule| {
            ["", "a"].contains(&&*rule.kind) && rule.major.unwrap_or(ANY) == ANY
        };
        let last = self.bundle.linux.resources.devices.iter().rfind(for_everything);
        last.is_some_and(|rule| rule.allow && rule.access.contains('w'))
    }

    /// Whether the bundle, as the engine made it, lets the container open this host node.
    pub fn can_open(&self, node: &DeviceNode) -> bool {
        let (devices, numbers) = (self.devices(), (node.major, node.minor));
        let mounted = || {
            self.bundle.mounts.iter().filter(|mount| mount.is_bind()).any(|mount| {
                let below = node.on_host().strip_prefix(&mount.source);
                below.is_ok_and(|below| mount.destination.join(below) == node.path)
            })
        };
        devices.allows(numbers) && (devices.listed.contains_key(&numbers) || mounted())
    }
}
