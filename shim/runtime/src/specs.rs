//! The CDI names in a request, looked up in the spec files.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{ContainerEdits, DeviceNode, QualifiedName, Registry};
use gpushim_config::{Config, Gpus};

use crate::request::Asked;

/// The kind that needs no spec file, as discovery can stand in for one.
const DISCOVERED_KIND: &str = "nvidia.com/gpu";

#[derive(Debug, Default)]
pub struct SpecDevices {
    pub defined: Vec<SpecDevice>,
    /// GPUs that were named the CDI way and that no spec file defines.
    pub discovered: Vec<Asked<Gpus>>,
    /// Files that were skipped, and might have defined one of the names.
    pub problems: Vec<String>,
}

#[derive(Debug)]
pub struct SpecDevice {
    pub name: QualifiedName,
    pub file: PathBuf,
    /// With the host's live device numbers.
    pub edits: ContainerEdits,
}

impl SpecDevices {
    pub fn load(names: &[QualifiedName], config: &Config) -> Result<Self> {
        let registry = Registry::load_for(&config.cdi_dirs, names);
        let problems = registry.problems().iter().map(ToString::to_string).collect();
        let mut devices = Self { problems, ..Self::default() };
        let mut from_files = Vec::new();
        for name in names {
            match name.device.parse() {
                Ok(value) if name.kind == DISCOVERED_KIND && !registry.defines(name) => {
                    devices.discovered.push(Asked { value, origin: name.to_string() });
                }
                _ => from_files.push(name.clone()),
            }
        }
        for ((file, mut edits), name) in
            registry.edits_for(&from_files)?.into_iter().zip(from_files)
        {
            complete(&name, &mut edits).with_context(|| {
                let file = file.path.display();
                format!("{name}: {file} does not fit this node (make it anew, or remove it)")
            })?;
            devices.defined.push(SpecDevice { name, file: file.path.clone(), edits });
        }
        Ok(devices)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.defined.iter().flat_map(|device| &device.edits.device_nodes)
    }
}

fn complete(name: &QualifiedName, edits: &mut ContainerEdits) -> Result<()> {
    edits.device_nodes.iter_mut().try_for_each(DeviceNode::read_live)?;
    // CDI lets a spec describe a node that the host lacks. A GPU driver's spec is a snapshot of the
    // host, so there a missing path means that it is stale, and its numbers may be anyone's now.
    if ["nvidia.com", "amd.com"].iter().any(|vendor| name.vendor().ends_with(vendor)) {
        let nodes = edits.device_nodes.iter().map(DeviceNode::on_host);
        let sources = edits.mounts.iter().map(|mount| mount.host_path.as_path());
        for path in nodes.chain(sources).filter(|path| path.is_absolute()) {
            ensure!(path.exists(), "{} is missing", path.display());
        }
    }
    Ok(())
}
