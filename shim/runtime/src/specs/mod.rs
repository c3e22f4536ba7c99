//! The CDI names in a request, looked up in the spec files.

mod cache;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{ContainerEdits, DeviceNode, QualifiedName, Registry, SpecFile};
use gpushim_config::{Config, Gpus};

use crate::hook;
use crate::node::gpu::Vendor;
use crate::node::nvidia::Nodes;
use crate::request::{Asked, Request};

/// The kinds that `gpushimctl generate` gives its specs.
pub const GPU_KIND: &str = "gpushim.io/gpu";
pub const RDMA_KIND: &str = "gpushim.io/rdma";

#[derive(Debug, Default)]
pub struct SpecDevices {
    pub defined: Vec<SpecDevice>,
    /// GPUs that were named the CDI way and that no spec file defines.
    pub discovered: Vec<Asked<Gpus>>,
    /// Whose GPUs the names give, if they give any.
    pub vendor: Option<Vendor>,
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
    #[inline(never)]
    pub fn load(request: &Request, config: &Config) -> Result<Self> {
        let names = &request.cdi;
        let registry = Registry::load_for(&config.cdi_dirs, names, cache::parse);
        let problems = registry.problems().iter().map(ToString::to_string).collect();
        let mut devices = Self { problems, ..Self::default() };
        let mut from_files = Vec::new();
        for name in names {
            let vendor = Vendor::of_kind(&name.kind)
                .or_else(|| (name.kind == GPU_KIND).then(Vendor::of_node));
            let is_foreign = |file: Result<&SpecFile>| !file.is_ok_and(is_generated);
            // A spec that we generated is a snapshot of discovery, and discovery is never stale.
            let discovered = vendor.filter(|_| !registry.file_for(name).is_some_and(is_foreign));
            let Some((vendor, Ok(value))) = discovered.map(|vendor| (vendor, name.device.parse()))
            else {
                from_files.push(name.clone());
                continue;
            };
            let first = request.vendor.or(devices.vendor).unwrap_or(vendor);
            ensure!(
                first == vendor,
                "{name}: a container gets one vendor's GPUs, and this one has {first}'s; ask for one kind"
            );
            devices.vendor = Some(vendor);
            devices.discovered.push(Asked { value, origin: name.to_string() });
        }
        if from_files.iter().any(|name| Vendor::behind(name) == Some(Vendor::Nvidia)) {
            // Mends the nodes that the specs are about to be held against.
            let _ = Nodes::new(config).control();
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
        let brought =
            Vendor::of_nodes(devices.nodes().map(|node| (&node.path, node.major, node.minor)));
        Ok(Self { vendor: devices.vendor.or(brought), ..devices })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &DeviceNode> {
        self.defined.iter().flat_map(|device| &device.edits.device_nodes)
    }
}

/// The name that `gpushimctl generate` gives the spec of a kind.
pub fn generated_name(kind: &str) -> String {
    format!("gpushim-{}.json", kind.replace('/', "-"))
}

/// An AMD spec has no hook, and so is known by its name alone.
pub fn is_generated(file: &SpecFile) -> bool {
    file.path.ends_with(generated_name(&file.spec.kind))
        || file.spec.container_edits.hooks.iter().any(hook::is_ours)
}

/// Gives `edits` the host's live numbers. Fails where the spec does not fit the host.
pub fn complete(name: &QualifiedName, edits: &mut ContainerEdits) -> Result<()> {
    edits.device_nodes.iter_mut().try_for_each(|node| node.read_live().map(drop))?;
    // CDI lets a spec describe a node that the host lacks. A GPU driver's spec is a snapshot of the
    // host, so there a missing path means that it is stale, and its numbers may be anyone's now.
    if Vendor::behind(name).is_some() {
        let nodes = edits.device_nodes.iter().map(DeviceNode::on_host);
        let sources = edits.mounts.iter().map(|mount| mount.host_path.as_path());
        for path in nodes.chain(sources).filter(|path| path.is_absolute()) {
            ensure!(path.exists(), "{} is missing", path.display());
        }
    }
    Ok(())
}
