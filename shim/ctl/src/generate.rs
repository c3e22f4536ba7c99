//! `gpushimctl generate`: writes the host's GPUs and RDMA devices as CDI specs, for engines that support CDI.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gpushim_cdi::Spec;
use gpushim_config::Config;
use gpushim_core::apply::spec::render;
use gpushim_core::plan::catalog::Catalog;
use gpushim_core::vendor::Vendor;
use gpushim_core::wire::spec::{GPU_KIND, RDMA_KIND, generated_file_name};
use gpushim_host::system::files::discard;
use gpushim_host::system::programs::sibling_program;
use gpushim_host::system::replace::{Access, replace};
use gpushim_host::{prepare, probe};

use crate::output;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The GPUs' CDI kind. Use nvidia.com/gpu or amd.com/gpu to keep existing CDI names working.
    #[arg(long, default_value = GPU_KIND)]
    kind: String,
    /// The directory to write to, or - to print the GPUs' spec. [default: the last of cdi_dirs]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print the paths of the written files as a JSON list.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  sudo gpushimctl generate --kind nvidia.com/gpu
  podman run --device nvidia.com/gpu=0 --device gpushim.io/rdma=mlx5_0 IMAGE nvidia-smi";

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let (kind, program) = (args.kind.as_str(), sibling_program("gpushim")?);
    let vendor = Vendor::of_kind(kind).unwrap_or_else(probe::gpus::default_vendor);
    let gpu_spec =
        render(&Catalog::of_gpus(&prepare::inventory(vendor, config)?)?, kind, &program)?;
    let dir = args
        .output
        .as_ref()
        .or(config.cdi_dirs.last())
        .context("cdi_dirs is empty; give --output")?;
    if dir == Path::new("-") {
        return output::json(&gpu_spec.context("this host has no GPU")?);
    }
    ensure!(gpu_spec.is_some() || kind == GPU_KIND, "this host has no GPU for the kind {kind}");
    let rdma_devices = Catalog::of_rdma_devices(&probe::rdma::read(None, config)?, config);
    let rdma_spec = render(&rdma_devices, RDMA_KIND, &program)?;
    ensure!(gpu_spec.is_some() || rdma_spec.is_some(), "this host has no GPU and no RDMA device");

    let mut written = Vec::new();
    for (kind, spec) in [(kind, gpu_spec), (RDMA_KIND, rdma_spec)] {
        let path = dir.join(generated_file_name(kind));
        match spec {
            Some(spec) => {
                write(&spec, dir, &path)?;
                written.push(path);
            }
            // An earlier run may have written a spec for devices that are gone.
            None => discard(&path),
        }
    }
    if args.json {
        return output::json(&written);
    }
    for path in written {
        output::line(&format!("wrote {}", path.display()))?;
    }
    Ok(())
}

fn write(spec: &Spec, dir: &Path, path: &Path) -> Result<()> {
    let existing = probe::spec_files::load_all(&[dir.into()]);
    let mut others = existing.files().iter().filter(|file| file.path != path);
    if let Some(other) = others.find(|file| file.spec.kind == spec.kind) {
        bail!(
            "{} already defines {}, and engines would reject both specs; remove that file",
            other.path.display(),
            spec.kind
        );
    }
    let text = serde_json::to_string_pretty(spec)? + "\n";
    fs::create_dir_all(dir)
        .and_then(|()| replace(path, text.as_bytes(), Access::PUBLIC))
        .with_context(|| format!("cannot write {}", path.display()))
}
