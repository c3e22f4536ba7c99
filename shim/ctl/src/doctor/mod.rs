//! `gpushimctl doctor`: what would stop a container, or slow it in silence, and how to mend that.

mod gpus;
mod rdma;
mod software;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use gpushim::node::gpu::Vendor;
use gpushim::node::rdma::Fabric;
use gpushim::rootfs::Root;
use gpushim_config::Config;
use serde::Serialize;

use crate::inspect::Process;
use crate::output::{self, Colour};

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Also check that this unpacked image has the verbs providers that the node's devices need.
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    /// The same, for the image of a running container.
    #[arg(long, conflicts_with = "image")]
    container: Option<String>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "It fails for a fault, and not for a warning.

Examples:
  sudo gpushimctl doctor
  sudo gpushimctl doctor --container trainer";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Containers start, and may be slower or less safe than they could be.
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    finding: String,
    /// For a shell.
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, finding: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, finding: finding.into(), fix: None }
    }

    fn warning(check: &'static str, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, status: Status::Warning, finding: finding.into(), fix: Some(fix.into()) }
    }

    fn fault(check: &'static str, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Fault, ..Self::warning(check, finding, fix) }
    }
}

/// `problems`, or where there are none, `otherwise`.
fn or_ok(
    problems: impl IntoIterator<Item = Finding>,
    check: &'static str,
    otherwise: impl Into<String>,
) -> Vec<Finding> {
    let problems: Vec<_> = problems.into_iter().collect();
    if problems.is_empty() { vec![Finding::ok(check, otherwise)] } else { problems }
}

/// A name or a path from the node, as one word of a fix.
fn quoted(word: impl AsRef<std::path::Path>) -> String {
    let word = word.as_ref().to_string_lossy();
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/-_.:".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub fn run(args: &Args) -> Result<()> {
    let image = match (&args.image, &args.container) {
        (Some(dir), _) => {
            Some(Root::open(dir).with_context(|| format!("cannot open {}", dir.display()))?)
        }
        (_, Some(name)) => Some(Process::find(name)?.0.root),
        _ => None,
    };
    let findings = examine(image.as_ref());
    if args.json { output::json(&findings) } else { print(&findings) }?;
    let faults = findings.iter().filter(|finding| finding.status == Status::Fault).count();
    ensure!(faults == 0, "found {faults} fault{}", if faults == 1 { "" } else { "s" });
    Ok(())
}

fn examine(image: Option<&Root>) -> Vec<Finding> {
    let (config, loaded) = match Config::load() {
        Ok(config) => {
            (config.clone(), Finding::ok("configuration", config.path.display().to_string()))
        }
        Err(error) => {
            let config = Config::salvage();
            let fix = format!("sudoedit {}", quoted(&config.path));
            (config, Finding::fault("configuration", format!("{error:#}"), fix))
        }
    };
    thread::scope(|scope| {
        // Each of these waits for another program.
        let slow = [scope.spawn(|| software::runtime(&config)), scope.spawn(software::podman)];
        let mut findings = vec![loaded, software::kernel()];
        findings.extend(software::engines());
        let (driver, gpu_findings) = gpus::driver(&config);
        findings.extend(gpu_findings);
        findings.extend(gpus::specs(&config, driver.as_ref()));
        findings.extend(gpus::mps(&config));
        match Fabric::read(driver.as_ref(), &config) {
            Ok(fabric) => {
                let nvidia = driver.is_some() && Vendor::of_node() == Vendor::Nvidia;
                findings.extend(rdma::examine(&fabric, &config, nvidia, image));
            }
            Err(error) => findings.push(Finding::fault(
                "rdma",
                format!("{error:#}"),
                format!("sudoedit {}", quoted(&config.path)),
            )),
        }
        findings.extend(rdma::networks(&config));
        findings.splice(2..2, slow.into_iter().flat_map(|check| check.join().ok().flatten()));
        findings
    })
}

fn print(findings: &[Finding]) -> Result<()> {
    for Finding { check, status, finding, fix } in findings {
        let (word, colour) = match status {
            Status::Ok => ("ok", Colour::Green),
            Status::Warning => ("warning", Colour::Yellow),
            Status::Fault => ("FAULT", Colour::Red),
        };
        output::marked(&format!("{word:8} {check:14} {finding}"), word, colour)?;
        fix.iter().try_for_each(|fix| output::line(&format!("{:23} {fix}", "")))?;
    }
    Ok(())
}
