//! The rules that a spec must meet beyond its shape.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use crate::name;
use crate::spec::{ContainerEdits, Spec};

/// The supported versions, oldest first. Every part has one digit, so they compare as strings.
const VERSIONS: [&str; 8] =
    ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0"];

impl Spec {
    pub fn validate(&self) -> Result<()> {
        self.check_version()?;
        name::check_kind(&self.kind)?;
        check_edits(&self.container_edits).context("containerEdits")?;
        ensure!(!self.devices.is_empty(), "it lists no devices");
        let mut names = HashSet::new();
        for device in &self.devices {
            let name = &device.name;
            name::check_device(name)?;
            ensure!(names.insert(name), "device {name:?} is listed twice");
            ensure!(!device.container_edits.is_empty(), "device {name:?} has no containerEdits");
            check_edits(&device.container_edits).with_context(|| format!("device {name:?}"))?;
        }
        Ok(())
    }

    fn check_version(&self) -> Result<()> {
        let version = self.cdi_version.strip_prefix('v').unwrap_or(&self.cdi_version);
        ensure!(
            VERSIONS.contains(&version),
            "cdiVersion {:?} is not one of {}",
            self.cdi_version,
            VERSIONS.join(", ")
        );
        let (needed, feature) = self.minimum_version();
        ensure!(version >= needed, "{feature} needs cdiVersion {needed}, not {version}");
        let mut rdt = self.all_edits().filter_map(|edits| edits.intel_rdt.as_ref());
        if version >= "1.1.0" && rdt.any(|rdt| rdt.enable_cmt || rdt.enable_mbm) {
            bail!("cdiVersion 1.1.0 dropped enableCMT and enableMBM; use enableMonitoring");
        }
        Ok(())
    }

    fn all_edits(&self) -> impl Iterator<Item = &ContainerEdits> {
        self.devices.iter().map(|device| &device.container_edits).chain([&self.container_edits])
    }

    /// The lowest version that can express this spec, and the feature that calls for it.
    pub fn minimum_version(&self) -> (&'static str, &'static str) {
        let edits = |uses: fn(&ContainerEdits) -> bool| self.all_edits().any(uses);
        let mut rdt = self.all_edits().filter_map(|edits| edits.intel_rdt.as_ref());
        let features = [
            ("1.1.0", "netDevices", edits(|e| !e.net_devices.is_empty())),
            (
                "1.1.0",
                "schemata or enableMonitoring",
                rdt.any(|rdt| rdt.schemata.is_some() || rdt.enable_monitoring),
            ),
            ("0.7.0", "intelRdt", edits(|e| e.intel_rdt.is_some())),
            ("0.7.0", "additionalGids", edits(|e| !e.additional_gids.is_empty())),
            (
                "0.6.0",
                "an annotation",
                !self.annotations.is_empty()
                    || self.devices.iter().any(|device| !device.annotations.is_empty()),
            ),
            (
                "0.6.0",
                "a dot in the class",
                self.kind.split_once('/').is_some_and(|(_, class)| class.contains('.')),
            ),
            (
                "0.5.0",
                "a device name that starts with a digit",
                self.devices.iter().any(|d| d.name.starts_with(|c: char| c.is_ascii_digit())),
            ),
            (
                "0.5.0",
                "a device node's hostPath",
                edits(|e| e.device_nodes.iter().any(|node| node.host_path.is_some())),
            ),
            ("0.4.0", "a mount's type", edits(|e| e.mounts.iter().any(|m| m.fs_type.is_some()))),
        ];
        let newest = features.into_iter().find(|(.., used)| *used);
        newest.map_or((VERSIONS[0], "any spec"), |(version, feature, _)| (version, feature))
    }
}

fn check_edits(edits: &ContainerEdits) -> Result<()> {
    for entry in edits.env.iter().chain(edits.hooks.iter().flat_map(|hook| &hook.env)) {
        ensure!(entry.find('=').is_some_and(|at| at > 0), "env {entry:?} must be NAME=VALUE");
    }
    for node in &edits.device_nodes {
        ensure!(!node.path.as_os_str().is_empty(), "a device node has no path");
        let permissions = &node.permissions;
        ensure!(
            permissions == "none" || permissions.chars().all(|c| "rwm".contains(c)),
            "device node {:?}: permissions {permissions:?} must be letters of \"rwm\", or \"none\"",
            node.path
        );
    }
    for mount in &edits.mounts {
        ensure!(!mount.host_path.as_os_str().is_empty(), "a mount has no hostPath");
        ensure!(!mount.container_path.as_os_str().is_empty(), "a mount has no containerPath");
    }
    if let Some(id) = edits.intel_rdt.as_ref().map(|rdt| rdt.clos_id.as_str()) {
        let file_name = id.len() < 4096 && id != "." && id != ".." && !id.contains(['/', '\n']);
        ensure!(file_name || id == "/", "closID {id:?} must be a file name, or \"/\"");
    }
    let (mut on_host, mut inside) = (HashSet::new(), HashSet::new());
    for device in &edits.net_devices {
        let (host_name, name) = (&device.host_interface_name, &device.name);
        ensure!(on_host.insert(host_name), "netDevices moves {host_name:?} twice");
        ensure!(inside.insert(name), "netDevices gives two interfaces the name {name:?}");
    }
    Ok(())
}
