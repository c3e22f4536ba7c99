//! `gpushimctl labels`: what the node has, for Kubernetes to schedule by.

use std::collections::BTreeMap;

use anyhow::Result;
use gpushim::node::gpu::Vendor;
use gpushim::node::rdma::{Fabric, LinkLayer};
use gpushim::plan::pairing::pair;
use gpushim::plan::usable_rdma;
use gpushim_config::Config;

use crate::output;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Print them as the tags of a Cluster Autoscaler node template, for a group that scales from zero.
    #[arg(long)]
    autoscaler: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Examples:
  kubectl label node \"$(hostname)\" --overwrite $(gpushimctl labels)
  gpushimctl labels --autoscaler";

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let prefix =
        if args.autoscaler { "k8s.io/cluster-autoscaler/node-template/label/" } else { "" };
    let labels: BTreeMap<_, _> =
        read(config)?.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect();
    if args.json {
        return output::json(&labels);
    }
    labels.iter().try_for_each(|(key, value)| output::line(&format!("{key}={value}")))
}

fn read(config: &Config) -> Result<Vec<(&'static str, String)>> {
    let vendor = Vendor::of_node();
    let (gpus, driver) = vendor.read(config)?;
    let mut labels = Vec::new();
    if let Some((first, driver)) = gpus.first().zip(driver.as_ref()) {
        let linked =
            gpus.iter().any(|gpu| gpus.iter().any(|other| gpu.facts.is_linked_to(&other.facts)));
        labels
            .extend((vendor == Vendor::Nvidia).then(|| ("nvidia.com/gpu.present", "true".into())));
        labels.extend([
            ("gpushim/gpu.vendor", vendor.to_string().to_lowercase()),
            (
                "gpushim/gpu.model",
                label_value(first.facts.model.split(" MIG").next().unwrap_or_default()),
            ),
            ("gpushim/gpu.count", driver.slots.len().to_string()),
            ("gpushim/nvlink", linked.to_string()),
        ]);
    }
    // The fabric that `nearest` would choose.
    let fabric = Fabric::read(driver.as_ref(), config)?;
    let usable = usable_rdma(&fabric, config);
    let paired = pair(&fabric.gpu_places, &usable).into_values().next().map(|(device, _)| device);
    let layer = paired.map_or_else(
        || usable.iter().filter_map(|device| device.link_layer()).max(),
        |device| device.link_layer(),
    );
    labels.extend(layer.map(|layer| match layer {
        LinkLayer::InfiniBand => ("gpushim/rdma", "infiniband".into()),
        LinkLayer::Ethernet => ("gpushim/rdma", "roce".into()),
        LinkLayer::Other => ("gpushim/rdma", "efa".into()),
    }));
    Ok(labels)
}

/// At most 63 characters, with a letter or digit at each end.
fn label_value(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let value: String = words.collect::<Vec<_>>().join("-").chars().take(63).collect();
    value.trim_end_matches('-').into()
}
