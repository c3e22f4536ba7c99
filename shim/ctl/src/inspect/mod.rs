//! `gpushimctl inspect`: what running containers have, as read from their processes.

mod access;
mod cgroup;
mod find;
mod nvlink;
mod print;
mod process;
mod summary;
mod watch;

use std::time::Duration;

use anyhow::{Result, ensure};
use gpushim_config::Config;
use gpushim_core::facts::gpu::Gpu;
use gpushim_core::vendor::Vendor;
use gpushim_host::probe;
use serde_json::json;

pub use self::access::{PROBE_COMMAND, probe};
pub use self::find::find;
use self::process::Process;
use self::summary::Summary;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A container's ID or a prefix of it, its Docker or Podman name, or the PID of any process.
    #[arg(required = true, value_name = "CONTAINER")]
    containers: Vec<String>,
    /// Keep running, and show the traffic on the containers' RDMA devices and interfaces.
    #[arg(long, short)]
    watch: bool,
    /// The time between two readings, in seconds.
    #[arg(long, default_value_t = 1.0, requires = "watch")]
    interval: f64,
    /// Stop after this many readings.
    #[arg(long, requires = "watch")]
    count: Option<u64>,
    /// Print JSON. With --watch, print one line for each reading.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  sudo gpushimctl inspect trainer --watch    # is it using RDMA at all?
  sudo gpushimctl inspect rank0 rank1        # can NCCL use NVLink between them?";

pub fn run(args: &Args, config: &Config) -> Result<()> {
    ensure!((0.01..=3600.0).contains(&args.interval), "--interval must be from 0.01 to 3600");
    let fabric = probe::rdma::read(None, config)?;
    let processes = args.containers.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?;
    let vendor = vendor_of(&processes[0]);
    let gpus = host_gpus(vendor, config);

    let mut containers = Vec::new();
    for (name, process) in args.containers.iter().zip(processes) {
        containers.push(Summary::read(name, process, vendor, &gpus, &fabric)?);
    }
    let conditions =
        if containers.len() > 1 { nvlink::conditions(&containers, &gpus) } else { Vec::new() };

    if !args.json {
        print::report(&containers, &conditions)?;
    } else if !args.watch {
        output::json(&json!({ "containers": containers, "nvlink": conditions }))?;
    }
    if args.watch {
        watch::run(&containers, Duration::from_secs_f64(args.interval), args.count, args.json)?;
    }
    Ok(())
}

/// A host can have GPUs of several vendors, so the container's device nodes say which it uses.
fn vendor_of(process: &Process) -> Vendor {
    let uses = |vendor: &Vendor| process.root.find(vendor.table().control_node.as_ref()).is_ok();
    Vendor::all().find(uses).unwrap_or_else(probe::gpus::default_vendor)
}

/// A failure is only a warning here, because the rest of the report is useful without the GPUs.
fn host_gpus(vendor: Vendor, config: &Config) -> Vec<Gpu> {
    match probe::gpus::inventory(vendor, config) {
        Ok(inventory) => inventory.gpus,
        Err(error) => {
            tracing::warn!("no GPU is shown: {error:#}");
            Vec::new()
        }
    }
}
