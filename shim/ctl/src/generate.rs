//! `gpushimctl generate`: the inventory as CDI specs, for engines that read those themselves.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpushim::allocation::numbering::Numbering;
use gpushim::apply::driver_edits;
use gpushim::node::gpu::Vendor;
use gpushim::node::rdma::Fabric;
use gpushim::plan::DriverMount;
use gpushim::specs::{GPU_KIND, RDMA_KIND, generated_name};
use gpushim_cdi::files::{self, Access};
use gpushim_cdi::{ContainerEdits, Device, DeviceNode, Registry, Spec};
use gpushim_config::Config;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The GPUs' CDI kind. nvidia.com/gpu or amd.com/gpu keeps existing manifests working.
    #[arg(long, default_value = GPU_KIND)]
    kind: String,
    /// The folder to write to, or - to print the GPUs' spec. [default: the last of cdi_dirs]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print the files that were written as JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  sudo gpushimctl generate --kind nvidia.com/gpu
  podman run --device nvidia.com/gpu=0 --device gpushim.io/rdma=mlx5_0 IMAGE nvidia-smi";

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let gpus = gpu_spec(&args.kind, config)?;
    let dir = args
        .output
        .as_ref()
        .or(config.cdi_dirs.last())
        .context("cdi_dirs is empty; give --output")?;
    if dir == Path::new("-") {
        return output::json(&gpus.context("this node has no GPU")?);
    }
    ensure!(
        gpus.is_some() || args.kind == GPU_KIND,
        "this node has no GPU for the kind {}",
        args.kind
    );
    let specs = [(&*args.kind, gpus), (RDMA_KIND, rdma_spec(config)?)];
    ensure!(
        specs.iter().any(|(_, spec)| spec.is_some()),
        "this node has no GPU and no RDMA device"
    );
    let mut written = Vec::new();
    for (kind, spec) in specs {
        let path = dir.join(generated_name(kind));
        let Some(spec) = spec else {
            let _ = fs::remove_file(path);
            continue;
        };
        let others = Registry::load_all(std::slice::from_ref(dir));
        let rival = others.files().iter().find(|file| file.spec.kind == kind && file.path != path);
        if let Some(rival) = rival {
            bail!(
                "{} defines {kind} too, and no engine would use either; remove it",
                rival.path.display()
            );
        }
        let text = serde_json::to_string_pretty(&spec)? + "\n";
        fs::create_dir_all(dir)
            .and_then(|()| files::replace(&path, text.as_bytes(), Access::PUBLIC))
            .with_context(|| format!("cannot write {}", path.display()))?;
        written.push(path);
    }
    if args.json {
        output::json(&written)
    } else {
        written.iter().try_for_each(|path| output::line(&format!("wrote {}", path.display())))
    }
}

fn gpu_spec(kind: &str, config: &Config) -> Result<Option<Spec>> {
    let vendor = Vendor::of_kind(kind).unwrap_or_else(Vendor::of_node);
    let (gpus, Some(driver)) = vendor.read(config)? else { return Ok(None) };
    if let Some(failure) = &driver.failure {
        bail!("{failure}");
    }
    let mut devices: BTreeMap<String, Vec<&DeviceNode>> = BTreeMap::new();
    for (gpu, label) in Numbering::of_node(&gpus).labels() {
        let (gpu, index) = (&gpus[gpu], label.split(':').next().unwrap_or_default());
        for name in [&label, index, &gpu.facts.uuid, gpu.facts.gpu_uuid(), "all"] {
            devices.entry(name.into()).or_default().extend(gpu.compute_nodes().chain(&gpu.display));
        }
    }
    let mut common = edits(&driver.control_nodes);
    if vendor == Vendor::Nvidia {
        let program = gpushim::subprocess::own_path()?.with_file_name("gpushim");
        common.append(driver_edits(&DriverMount::new(&driver, gpus.iter()), &program)?);
        common.mounts.extend(driver.sockets);
        // Should NVIDIA's own hook be installed too, it must not act on the image's "all".
        common.env.push("NVIDIA_VISIBLE_DEVICES=void".into());
    }
    spec(kind, devices, common)
}

fn rdma_spec(config: &Config) -> Result<Option<Spec>> {
    let fabric = Fabric::read(None, config)?;
    let mut devices: BTreeMap<String, Vec<&DeviceNode>> = BTreeMap::new();
    for device in fabric.devices.iter().filter(|device| config.rdma.includes(&device.name)) {
        for (name, node) in
            device.node.iter().flat_map(|node| [(&*device.name, node), ("all", node)])
        {
            devices.entry(name.into()).or_default().push(node);
        }
    }
    spec(RDMA_KIND, devices, edits(&fabric.connection_manager))
}

fn spec(
    kind: &str,
    devices: BTreeMap<String, Vec<&DeviceNode>>,
    common: ContainerEdits,
) -> Result<Option<Spec>> {
    if devices.is_empty() {
        return Ok(None);
    }
    let device =
        |(name, nodes)| Device { name, container_edits: edits(nodes), ..Device::default() };
    let devices = devices.into_iter().map(device).collect();
    let mut spec = Spec { kind: kind.into(), devices, container_edits: common, ..Spec::default() };
    spec.cdi_version = spec.minimum_version().0.into();
    spec.validate()?;
    Ok(Some(spec))
}

/// Paths alone: the engine then reads the live numbers, and gives each node to the container's user.
fn edits<'a>(nodes: impl IntoIterator<Item = &'a DeviceNode>) -> ContainerEdits {
    let mut edits = ContainerEdits::default();
    for DeviceNode { path, host_path, .. } in nodes {
        let node = DeviceNode {
            path: path.clone(),
            host_path: host_path.clone(),
            ..DeviceNode::default()
        };
        if !edits.device_nodes.contains(&node) {
            edits.device_nodes.push(node);
        }
    }
    edits
}
