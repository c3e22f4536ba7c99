//! `gpushimctl explain`: the plan that `create` would follow.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim::command::Runtime;
use gpushim::command::line::CommandLine;
use gpushim::container::Container;
use gpushim::plan::Plan;
use gpushim::resolve;
use gpushim_config::{Config, words};
use serde_json::json;

use crate::output;

#[derive(clap::Args)]
#[command(arg_required_else_help = true, after_help = EXAMPLES)]
pub struct Args {
    /// An OCI bundle's folder. The flags below take the place of its annotations.
    #[arg(long, short, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// all, none, or indices, ranges, UUIDs and PCI addresses.
    #[arg(long)]
    gpus: Option<String>,
    /// none, nvlink or all.
    #[arg(long)]
    peers: Option<String>,
    /// none, nearest, all, auto, or device names.
    #[arg(long)]
    rdma: Option<String>,
    /// none, nearest, or interface names.
    #[arg(long)]
    net: Option<String>,
    /// on or off.
    #[arg(long)]
    mps: Option<String>,
    /// Assume the host's network namespace, as with `docker run --network host`.
    #[arg(long, conflicts_with = "bundle")]
    host_network: bool,
    /// Print the plan as JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  gpushimctl explain --gpus 0,1 --peers nvlink --rdma nearest
  gpushimctl explain --bundle ./bundle --json";

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let mut container = match &args.bundle {
        Some(dir) => Container::open(dir)?,
        None => typical_container(args.host_network)?,
    };
    let flags = [
        ("gpus", &args.gpus),
        ("peers", &args.peers),
        ("rdma", &args.rdma),
        ("net", &args.net),
        ("mps", &args.mps),
    ];
    for (key, value) in flags {
        if let Some(value) = value {
            let (key, annotations) = (format!("gpushim/{key}"), &mut container.bundle.annotations);
            annotations.retain(|other, _| !other.trim().eq_ignore_ascii_case(&key));
            annotations.insert(key, value.clone());
        }
    }
    let plan = resolve(&container, config)?.unwrap_or_default();
    if let Ok(runtime) = Runtime::find(&CommandLine::default(), config) {
        runtime.check(&plan)?;
    }
    if args.json { output::json(&plan) } else { print(&plan) }
}

/// A container as the engines make it by default.
pub fn typical_container(host_network: bool) -> Result<Container> {
    let bundle = json!({
        "root": { "path": "rootfs" },
        "mounts": [
            { "destination": "/dev", "type": "tmpfs" },
            { "destination": "/dev/shm", "type": "tmpfs", "options": ["size=65536k"] },
        ],
        "linux": {
            "namespaces": if host_network { json!([]) } else { json!([{ "type": "network" }]) },
            "resources": { "devices": [{ "allow": false, "access": "rwm" }] },
        },
    });
    Container::new(serde_json::from_value(bundle)?, Path::new("/nonexistent"))
}

fn print(plan: &Plan) -> Result<()> {
    for decision in &plan.decisions {
        let warning = if decision.warning { "warning: " } else { "" };
        output::line(&format!("{warning}{}", decision.subject))?;
        output::line(&format!("    {}", decision.reason))?;
    }
    let edits = &plan.edits;
    let added = [
        (
            "device nodes",
            words::join(edits.device_nodes.iter().map(|node| node.path.display()), " "),
        ),
        (
            "mounts",
            words::join(edits.mounts.iter().map(|mount| mount.container_path.display()), " "),
        ),
        ("hooks", words::join(edits.hooks.iter().map(|hook| hook.path.display()), " ")),
    ];
    for (title, paths) in added.iter().filter(|(_, paths)| !paths.is_empty()) {
        output::line(title)?;
        output::line(&format!("    {paths}"))?;
    }
    if plan.changes_nothing() {
        output::line("Nothing would be added, and the bundle would stay as it is.")?;
    }
    Ok(())
}
