//! The character devices that a bundle lists, and those that its cgroup rules let it open.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpushim_cdi::bundle::view::{DeviceRule, Linux};

/// A major and a minor.
type Numbers = (i64, i64);
/// Matches every number in a rule.
const ANY: i64 = -1;

/// A plan asks about every device node of the host, and a bundle can list thousands, so they are
/// indexed by their numbers.
#[derive(Clone, Debug, Default)]
pub struct DeviceIndex {
    listed: BTreeMap<Numbers, Vec<PathBuf>>,
    rules: BTreeMap<Numbers, Rules>,
    /// A rootless engine writes no rules, and leaves the decision to the caller's cgroup.
    has_no_rules: bool,
}

/// A summary of the rules that have the same numbers.
#[derive(Clone, Copy, Debug, Default)]
struct Rules {
    last_on_read: Option<Verdict>,
    last_on_write: Option<Verdict>,
    any_allows: bool,
}

#[derive(Clone, Copy, Debug)]
struct Verdict {
    /// The rule's index in the bundle. A later rule overrides an earlier one.
    index: usize,
    allow: bool,
}

impl DeviceIndex {
    pub fn of(linux: &Linux) -> Self {
        let rules = &linux.resources.devices;
        let mut devices = Self { has_no_rules: rules.is_empty(), ..Self::default() };
        for device in linux.devices.iter().filter(|device| device.kind == "c") {
            let paths = devices.listed.entry((device.major, device.minor)).or_default();
            paths.push(device.path.clone());
        }
        for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.kind != "b") {
            let numbers = (rule.major.unwrap_or(ANY), rule.minor.unwrap_or(ANY));
            let summary = devices.rules.entry(numbers).or_default();
            let verdict = Some(Verdict { index, allow: rule.allow });
            summary.any_allows |= rule.allow;
            if rule.access.contains('r') {
                summary.last_on_read = verdict;
            }
            if rule.access.contains('w') {
                summary.last_on_write = verdict;
            }
        }
        devices
    }

    pub fn lists(&self, numbers: Numbers) -> bool {
        self.listed.contains_key(&numbers)
    }

    /// Whether the rules allow both reading and writing.
    pub fn allows(&self, (major, minor): Numbers) -> bool {
        let matching = [(major, minor), (major, ANY), (ANY, minor), (ANY, ANY)];
        let last_allows = |access: fn(&Rules) -> Option<Verdict>| {
            let verdicts = matching.iter().filter_map(|numbers| access(self.rules.get(numbers)?));
            verdicts.max_by_key(|verdict| verdict.index).is_some_and(|verdict| verdict.allow)
        };
        self.has_no_rules
            || (last_allows(|rules| rules.last_on_read) && last_allows(|rules| rules.last_on_write))
    }

    /// The paths of a device that the bundle gives explicitly: it lists the device and has an allow
    /// rule for exactly its numbers. A privileged container has every device under one wildcard
    /// rule, and so was given none explicitly.
    pub fn given_paths(&self, numbers: Numbers) -> &[PathBuf] {
        let has_exact_rule = self.rules.get(&numbers).is_some_and(|rules| rules.any_allows);
        match self.listed.get(&numbers) {
            Some(paths) if has_exact_rule && self.allows(numbers) => paths,
            _ => &[],
        }
    }

    /// The path, major and minor of each device that the bundle gives explicitly.
    pub fn all_given(&self) -> Vec<(&Path, i64, i64)> {
        let mut given = Vec::new();
        for &(major, minor) in self.listed.keys() {
            given.extend(
                self.given_paths((major, minor)).iter().map(|path| (&**path, major, minor)),
            );
        }
        given
    }
}

pub fn allows_every_device(linux: &Linux) -> bool {
    let is_wildcard =
        |rule: &&DeviceRule| ["", "a"].contains(&&*rule.kind) && rule.major.unwrap_or(ANY) == ANY;
    let last = linux.resources.devices.iter().rfind(is_wildcard);
    last.is_some_and(|rule| rule.allow && rule.access.contains('w'))
}
