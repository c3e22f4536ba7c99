//! `gpushimctl inspect`: what running containers have, read from their processes.

mod process;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpushim::allocation::job::names_no_gpu;
use gpushim::allocation::numbering::{Numbering, in_library_order};
use gpushim::command::one_line;
use gpushim::node::gpu::{Gpu, Vendor};
use gpushim::node::rdma::Fabric;
use gpushim::plan::Decision;
use gpushim::record::Record;
use gpushim_config::{Config, words};
use serde::Serialize;
use serde_json::json;

pub use self::process::{PROBE_COMMAND, Process, probe};
use crate::output::{self, Colour};

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A container's ID or the start of one, its name under Docker or Podman, or any process's PID.
    #[arg(required = true, value_name = "CONTAINER")]
    containers: Vec<String>,
    /// Go on to show the rates of their RDMA devices and interfaces.
    #[arg(long, short)]
    watch: bool,
    /// The seconds between two readings.
    #[arg(long, default_value_t = 1.0, requires = "watch")]
    interval: f64,
    /// Stop after this many.
    #[arg(long, requires = "watch")]
    count: Option<u64>,
    /// Print JSON: with --watch, a line for each reading.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  sudo gpushimctl inspect trainer --watch    # is it using RDMA at all?
  sudo gpushimctl inspect rank0 rank1        # can NCCL use NVLink between them?";

const SHOWN_VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NCCL_", "UCX_"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Inspected {
    name: String,
    pid: u32,
    /// Indices, as `gpushimctl list` has them.
    gpus: Vec<String>,
    peers: Vec<String>,
    rdma: Vec<String>,
    interfaces: Vec<String>,
    memlock: String,
    shm_bytes: Option<u64>,
    env: BTreeMap<String, String>,
    /// Empty where gpushim did not edit it.
    decisions: Vec<Decision>,
    #[serde(skip)]
    process: Process,
}

#[derive(Serialize)]
struct Condition {
    name: &'static str,
    holds: bool,
    fix: Option<String>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    ensure!((0.01..=3600.0).contains(&args.interval), "--interval must be from 0.01 to 3600");
    let fabric = Fabric::read(None, config)?;
    let first = Process::find(&args.containers[0])?;
    let (vendor, gpus) = gpus_of(&first.0, config);
    let mut containers = vec![inspect(&args.containers[0], first, vendor, &gpus, &fabric)?];
    for name in &args.containers[1..] {
        containers.push(inspect(name, Process::find(name)?, vendor, &gpus, &fabric)?);
    }
    let conditions =
        if containers.len() > 1 { nvlink_conditions(&containers, &gpus) } else { Vec::new() };
    match (args.json, args.watch) {
        (true, true) => {}
        (true, false) => output::json(&json!({ "containers": containers, "nvlink": conditions }))?,
        (false, _) => print(&containers, &conditions)?,
    }
    if args.watch {
        watch::run(&containers, Duration::from_secs_f64(args.interval), args.count, args.json)?;
    }
    Ok(())
}

/// The node's GPUs of the vendor that the process has. RDMA is worth showing without them.
fn gpus_of(process: &Process, config: &Config) -> (Vendor, Vec<Gpu>) {
    let has = |node: &str| process.root.find(node.as_ref()).is_ok();
    let vendor =
        if has("/dev/kfd") && !has("/dev/nvidiactl") { Vendor::Amd } else { Vendor::of_node() };
    let found = vendor.read(config).inspect_err(|error| {
        eprintln!("gpushimctl: {}", one_line(&format!("no GPU is shown: {error:#}")));
    });
    (vendor, found.unwrap_or_default().0)
}

fn inspect(
    name: &str,
    (process, record): (Process, Option<Record>),
    vendor: Vendor,
    gpus: &[Gpu],
    fabric: &Fabric,
) -> Result<Inspected> {
    let rdma_nodes = fabric.devices.iter().flat_map(|device| &device.node);
    let open = process.open_nodes(gpus.iter().flat_map(Gpu::compute_nodes).chain(rdma_nodes))?;
    let env = process.environment()?;

    let opened =
        in_library_order(gpus, |gpu| gpus[*gpu].compute_nodes().all(|node| open.contains(node)));
    let own = match env.get(vendor.visible_devices()) {
        None => opened.clone(),
        Some(list) if names_no_gpu(list) => Vec::new(),
        Some(list) => {
            let numbering = Numbering::of(opened.clone(), gpus);
            let find = |word: &str| {
                numbering.find(&word.parse().ok()?).ok().filter(|found| !found.is_empty())
            };
            words::split(list)?.into_iter().map_while(find).flatten().collect()
        }
    };
    let labelled = |wanted: &dyn Fn(&usize) -> bool| {
        Numbering::of_node(gpus)
            .labels()
            .filter(|(gpu, _)| wanted(gpu))
            .map(|(_, label)| label)
            .collect()
    };
    let rdma = fabric
        .devices
        .iter()
        .filter(|device| device.node.as_ref().is_some_and(|node| open.contains(node)));
    let shown =
        env.0.iter().filter(|entry| SHOWN_VARIABLES.iter().any(|prefix| entry.starts_with(prefix)));
    Ok(Inspected {
        name: name.into(),
        pid: process.pid,
        gpus: labelled(&|gpu| own.contains(gpu)),
        peers: labelled(&|gpu| opened.contains(gpu) && !own.contains(gpu)),
        rdma: rdma.map(|device| device.name.clone()).collect(),
        interfaces: process.interface_bytes().into_keys().collect(),
        memlock: process.memlock().unwrap_or_default(),
        shm_bytes: process.shm().map(|(_, bytes)| bytes),
        env: shown
            .filter_map(|entry| entry.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        decisions: record.map(|record| record.decisions).unwrap_or_default(),
        process,
    })
}

/// What NCCL needs of two processes before it passes data between their GPUs directly.
fn nvlink_conditions(containers: &[Inspected], gpus: &[Gpu]) -> Vec<Condition> {
    let same = |of: &dyn Fn(&Inspected) -> Option<String>| {
        containers.windows(2).all(|pair| of(&pair[0]).is_some() && of(&pair[0]) == of(&pair[1]))
    };
    let opens_all = |one: &Inspected| {
        let mut everyones = containers.iter().flat_map(|other| &other.gpus);
        !one.gpus.is_empty()
            && everyones.all(|gpu| one.gpus.contains(gpu) || one.peers.contains(gpu))
    };
    let own = |one: &Inspected| -> Vec<_> {
        Numbering::of_node(gpus)
            .labels()
            .filter(|(_, label)| one.gpus.contains(label))
            .map(|(gpu, _)| &gpus[gpu].facts)
            .collect()
    };
    let is_linked = |one: &Inspected| {
        let mut others = containers.iter().filter(|other| other.pid != one.pid).flat_map(own);
        others.any(|theirs| own(one).iter().any(|ours| ours.is_linked_to(theirs)))
    };
    let host =
        |one: &Inspected| one.env.get("NCCL_HOSTID").cloned().or_else(|| one.process.host_name());
    let conditions = [
        (
            "peer nodes",
            containers.iter().all(opens_all),
            "--annotation gpushim/peers=nvlink (or all), beside gpushim/gpus",
        ),
        ("host name", same(&host), "--uts host, or the same --env NCCL_HOSTID=NAME"),
        ("/dev/shm", same(&|one| Some(one.process.shm()?.0)), "--ipc host"),
        (
            "network namespace",
            same(&|one| one.process.namespace("net")),
            "--network host, or --network container:NAME",
        ),
        (
            "linked GPUs",
            containers.iter().all(is_linked),
            "GPUs that `gpushimctl topo` shows as linked",
        ),
    ];
    conditions
        .map(|(name, holds, fix)| Condition {
            name,
            holds,
            fix: (!holds).then(|| format!("start each with {fix}")),
        })
        .into()
}

fn print(containers: &[Inspected], conditions: &[Condition]) -> Result<()> {
    for container in containers {
        output::line(&format!("{} (pid {})", container.name, container.pid))?;
        let rows = [
            ("GPUs", output::ranges(&container.gpus)),
            ("peers", output::ranges(&container.peers)),
            ("RDMA", container.rdma.join(" ")),
            ("interfaces", container.interfaces.join(" ")),
            ("memlock", container.memlock.clone()),
            (
                "/dev/shm",
                container.shm_bytes.map(|bytes| format!("{} MiB", bytes >> 20)).unwrap_or_default(),
            ),
            (
                "variables",
                words::join(
                    container.env.iter().map(|(name, value)| format!("{name}={value}")),
                    " ",
                ),
            ),
        ];
        let rows = rows.map(|(title, value)| {
            vec![title.into(), if value.is_empty() { "none".into() } else { value }]
        });
        let why = container.decisions.iter().map(|why| {
            vec![
                if why.warning { "warning" } else { "why" }.into(),
                format!("{}: {}", why.subject, why.reason),
            ]
        });
        output::grid(&rows.into_iter().chain(why).collect::<Vec<_>>())?;
    }
    if !conditions.is_empty() {
        output::line("What NCCL needs to use NVLink between them")?;
    }
    conditions.iter().try_for_each(|Condition { name, fix, .. }| match fix {
        None => output::marked(&format!("  yes  {name}"), "yes", Colour::Green),
        Some(fix) => output::marked(&format!("  no   {name}: {fix}"), "no", Colour::Red),
    })
}
