//! Looking up a request's CDI names, and checking their edits against the host.

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{ContainerEdits, DeviceNode, QualifiedName};
use gpushim_config::Config;
use gpushim_core::facts::specs::{SpecDevice, SpecDevices};
use gpushim_core::request::{Request, cdi};
use gpushim_core::vendor::Vendor;

use super::pending::Pending;
use super::{gpus, spec_cache, spec_files};
use crate::log::PassOver;
use crate::system::{device_node, trust};

pub(super) fn read(request: &Request, config: &Config, pending: &Pending) -> Result<SpecDevices> {
    if request.cdi.is_empty() {
        return Ok(SpecDevices::default());
    }
    let registry = spec_files::load_for(&config.cdi_dirs, &request.cdi, spec_cache::parse);
    let names = cdi::sort_names(&request.cdi, &registry, request.vendor, gpus::default_vendor)?;

    let mut defined = Vec::new();
    let expected = expected_nodes(&names.for_spec_files, config, pending);
    for ((file, mut edits), name) in
        registry.edits_for(&names.for_spec_files)?.into_iter().zip(names.for_spec_files)
    {
        fit_to_host(&name, &mut edits, &expected).with_context(|| {
            let file = file.path.display();
            format!("{name}: {file} does not fit this host (generate it again, or remove it)")
        })?;
        defined.push(SpecDevice { name, file: file.path.clone(), edits });
    }
    Ok(SpecDevices {
        defined,
        from_inventory: names.for_inventory,
        inventory_vendor: names.vendor,
        problems: registry.problems().iter().map(ToString::to_string).collect(),
    })
}

/// The control device nodes of the GPU vendors in `names`, including those that `prepare` has yet
/// to create.
pub fn expected_nodes(
    names: &[QualifiedName],
    config: &Config,
    pending: &Pending,
) -> Vec<DeviceNode> {
    let is_named =
        |vendor: &Vendor| names.iter().any(|name| Vendor::of_domain(name) == Some(*vendor));
    let nodes = Vendor::all().filter(is_named).filter_map(|vendor| {
        gpus::probe_of(vendor)
            .lazy_control_nodes(config, pending)
            .pass_over("the control device nodes")
    });
    nodes.flatten().collect()
}

/// Gives the device nodes in `edits` the host's current numbers, or those in `expected`. Fails if the
/// spec does not fit the host.
pub fn fit_to_host(
    name: &QualifiedName,
    edits: &mut ContainerEdits,
    expected: &[DeviceNode],
) -> Result<()> {
    let mut host_paths = Vec::new();
    for node in &mut edits.device_nodes {
        if let Some(known) = expected.iter().find(|known| known.on_host() == node.on_host()) {
            (node.node_type, node.major, node.minor) = (known.node_type, known.major, known.minor);
            node.file_mode = node.file_mode.or(known.file_mode);
            node.gid = node.gid.or(known.gid);
        } else {
            device_node::complete(node)?;
            host_paths.push(node.on_host());
        }
    }
    // A missing program is either replaced by gpushim or reported by the runtime.
    for hook in edits.hooks.iter().filter(|hook| hook.path.exists()) {
        trust::check(&hook.path).context("another user can replace a hook")?;
    }
    // CDI lets a spec describe a device node that the host lacks. But a GPU vendor's spec is a snapshot
    // of the host, so a missing path means that it is stale, and its numbers may be another device's.
    if Vendor::of_domain(name).is_some() {
        host_paths.extend(edits.mounts.iter().map(|mount| mount.host_path.as_path()));
        for path in host_paths.into_iter().filter(|path| path.is_absolute()) {
            ensure!(path.exists(), "{} is missing", path.display());
        }
    }
    Ok(())
}
