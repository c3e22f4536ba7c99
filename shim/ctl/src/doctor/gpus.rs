//! The GPUs' driver, its nodes, the CDI specs and the MPS daemon.

use std::collections::BTreeSet;
use std::path::Path;

use gpushim::hook;
use gpushim::node::gpu::{Driver, Vendor};
use gpushim::node::nvidia::{self, Nodes, is_gpu_name, mps};
use gpushim::specs::{complete, is_generated};
use gpushim::sys::{attribute, names_in};
use gpushim_cdi::{QualifiedName, Registry, SpecFile};
use gpushim_config::{Config, MpsDaemon};

use super::{Finding, or_ok, quoted};

const REDISCOVER: &str = "nvidia-smi && sudo gpushimctl discover";

pub fn driver(config: &Config) -> (Option<Driver>, Vec<Finding>) {
    if let Some(fault) = nvidia::is_loaded().then(|| missing_nodes(config)).flatten() {
        return (None, vec![fault]);
    }
    match Vendor::of_node().read(config) {
        Ok((gpus, Some(driver))) => {
            let finding =
                format!("{}, with {} GPUs that this user can open", driver.version, gpus.len());
            let failed =
                driver.failure.clone().map(|why| Finding::fault("driver", why, REDISCOVER));
            let mut findings = or_ok(failed, "driver", finding);
            findings.push(Finding::ok("nodes", "all there"));
            (Some(driver), findings)
        }
        Ok((_, None)) => {
            let unbound = names_in("/sys/bus/pci/devices")
                .into_iter()
                .find(|address| is_unbound_gpu(address));
            let fault = unbound.map(|address| {
                Finding::fault(
                    "driver",
                    format!("none is loaded for the NVIDIA GPU at {address}"),
                    "sudo modprobe nvidia",
                )
            });
            (None, or_ok(fault, "driver", "this node has no GPU"))
        }
        Err(error) => {
            let finding = format!("{error:#}");
            let fix = if finding.contains("does not match") { "sudo reboot" } else { REDISCOVER };
            (None, vec![Finding::fault("driver", finding, fix)])
        }
    }
}

/// One that another driver holds, for a virtual machine or a display, is meant to be so.
fn is_unbound_gpu(address: &str) -> bool {
    let dir = Path::new("/sys/bus/pci/devices").join(address);
    attribute(dir.join("vendor")).is_some_and(|id| id == "0x10de")
        && attribute(dir.join("class")).is_some_and(|class| class.starts_with("0x03"))
        && !dir.join("driver").exists()
}

fn missing_nodes(config: &Config) -> Option<Finding> {
    let nodes = Nodes::new(config);
    let count = || names_in(&nodes.dir).iter().filter(|name| is_gpu_name(name)).count();
    let listed = nvidia::slots().len();
    if count() < listed {
        // NVML makes them, as it would for the first container.
        let _ = Vendor::Nvidia.read(config);
    }
    let finding = match nodes.control() {
        Err(error) => format!("{error:#}"),
        Ok(_) if count() < listed => {
            format!("{} of the {listed} GPUs have a node in {}", count(), nodes.dir.display())
        }
        Ok(_) => return None,
    };
    Some(Finding::fault("nodes", finding, "sudo nvidia-modprobe -u -c0 && sudo nvidia-smi"))
}

pub fn specs(config: &Config, driver: Option<&Driver>) -> Vec<Finding> {
    let registry = Registry::load_all(&config.cdi_dirs);
    let set_aside = |path: &Path| format!("sudo mv {0} {0}.off", quoted(path));
    let mut problems: Vec<_> = registry
        .problems()
        .iter()
        .map(|problem| Finding::fault("specs", problem.to_string(), set_aside(&problem.path)))
        .collect();
    let mut seen = BTreeSet::new();
    for (name, file) in registry.names() {
        match file {
            Err(conflict) => {
                let (_, later) = registry.conflict_over(name).unwrap_or(("".as_ref(), "".as_ref()));
                problems.extend(
                    seen.insert((later, true))
                        .then(|| Finding::fault("specs", conflict.to_string(), set_aside(later))),
                );
            }
            Ok(file) if seen.insert((&file.path, false)) => {
                let (kind, path) = (&file.spec.kind, &file.path);
                let ours = is_generated(file) && kind.ends_with("/gpu");
                let again = || {
                    format!(
                        "sudo gpushimctl generate --kind {kind} --output {}",
                        quoted(path.parent().unwrap_or(path))
                    )
                };
                let fault = |why| {
                    Finding::fault(
                        "specs",
                        format!("{} is stale: {why}", path.display()),
                        if ours { again() } else { set_aside(path) },
                    )
                };
                problems.extend(staleness(file, driver).map(fault));
            }
            Ok(_) => {}
        }
    }
    or_ok(problems, "specs", format!("{} CDI names", registry.names().count()))
}

fn staleness(file: &SpecFile, driver: Option<&Driver>) -> Option<String> {
    let spec = &file.spec;
    let ours = spec.container_edits.hooks.iter().find(|hook| hook::is_ours(hook));
    if let Some((hook, driver)) =
        ours.zip(driver).filter(|(hook, driver)| !hook.args.concat().contains(&driver.version))
    {
        return Some(format!(
            "{} was told of another driver than {}",
            hook.path.display(),
            driver.version
        ));
    }
    let name = QualifiedName { kind: spec.kind.clone(), device: String::new() };
    let mut all =
        spec.devices.iter().map(|device| &device.container_edits).chain([&spec.container_edits]);
    all.find_map(|edits| complete(&name, &mut edits.clone()).err())
        .map(|error| format!("{error:#}"))
}

pub fn mps(config: &Config) -> Option<Finding> {
    let dir = &config.mps.pipe_dir;
    let socket = dir.join("control");
    if mps::listens(&socket) {
        return Some(Finding::ok("mps", format!("a daemon listens in {}", dir.display())));
    }
    let fix = format!("sudo CUDA_MPS_PIPE_DIRECTORY={} nvidia-cuda-mps-control -d", quoted(dir));
    let expected = config.mps != MpsDaemon::default() || socket.exists();
    (expected && nvidia::is_loaded())
        .then(|| Finding::fault("mps", format!("no daemon listens in {}", dir.display()), fix))
}
