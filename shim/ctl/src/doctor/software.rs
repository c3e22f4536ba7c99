//! The kernel, the low-level runtime and the engines.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use gpushim::command::Runtime;
use gpushim::command::line::CommandLine;
use gpushim::subprocess;
use gpushim::sys::attribute;
use gpushim_config::Config;

use super::{Finding, quoted};
use crate::caller::{is_root, on_path};
use crate::install::{Engine, Receipt};

/// The first two numbers in `text`.
fn version_in(text: &str) -> Option<(u32, u32)> {
    let mut numbers =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    numbers.next().zip(numbers.next())
}

fn version_line(program: &Path) -> Option<String> {
    let output =
        subprocess::run(Command::new(program).arg("--version"), &[], Duration::from_secs(5))
            .ok()?;
    Some(String::from_utf8_lossy(&output.stdout).lines().next()?.to_owned())
}

/// The command with which this distribution installs or upgrades `package`.
fn package_command(package: &str) -> String {
    format!("sudo {} install {package}", if on_path("dnf").is_some() { "dnf" } else { "apt-get" })
}

pub fn kernel() -> Finding {
    let release = attribute("/proc/sys/kernel/osrelease").unwrap_or_default();
    if version_in(&release) >= Some((5, 14)) {
        return Finding::ok("kernel", release);
    }
    let package = if on_path("dnf").is_some() { "kernel" } else { "linux-generic-hwe-20.04" };
    let fix = package_command(package) + "  # or your distribution's newer kernel, and reboot";
    Finding::fault("kernel", format!("{release} is older than 5.14"), fix)
}

pub fn runtime(config: &Config) -> Option<Finding> {
    let fault = |finding: String| Some(Finding::fault("runtime", finding, package_command("runc")));
    let path = match Runtime::find(&CommandLine::default(), config) {
        Ok(Runtime(path)) => path,
        Err(error) => return fault(error.to_string()),
    };
    let Some(line) = version_line(&path) else {
        return fault(format!("{} does not run", path.display()));
    };
    // The hook that brings the driver came with 1.0.0-rc91, and earlier ones skip it in silence.
    let candidate =
        line.split_once("1.0.0-rc").and_then(|(_, rest)| version_in(&format!("{rest}.0")));
    if line.starts_with("runc")
        && (version_in(&line) < Some((1, 0)) || candidate.is_some_and(|(number, _)| number < 91))
    {
        return fault(format!("{line} runs no createContainer hook"));
    }
    Some(Finding::ok("runtime", format!("{} ({line})", path.display())))
}

pub fn podman() -> Option<Finding> {
    let line = version_line(&on_path("podman")?)?;
    Some(match version_in(&line)? < (4, 6) {
        true => Finding::warning(
            "podman",
            format!("{line} copies an image's annotations, so an image can ask for devices"),
            package_command("podman") + "  # 4.6 or later",
        ),
        false => Finding::ok("podman", line),
    })
}

pub fn engines() -> Vec<Finding> {
    let receipts =
        match Receipt::all().and_then(|all| all.into_iter().collect::<Result<Vec<_>, _>>()) {
            Ok(receipts) => receipts,
            Err(error) => {
                return vec![Finding::fault(
                    "engines",
                    format!("{error:#}"),
                    "sudo gpushimctl install",
                )];
            }
        };
    let sudo = if is_root() { "sudo " } else { "" };
    let mut findings = Vec::new();
    for receipt in &receipts {
        let (name, Receipt { config, options, .. }) = (receipt.engine.name(), receipt);
        let again =
            format!("{sudo}gpushimctl install {name} {options} --config {}", quoted(config));
        findings.push(match receipt.lapse() {
            None => Finding::ok("engines", format!("{name} is set up in {}", config.display())),
            Some(lapse) => Finding::fault("engines", format!("{name}: {lapse}"), again),
        });
    }
    // Without root, the system's receipts cannot be read.
    for engine in Engine::found()
        .into_iter()
        .filter(|engine| is_root() && !receipts.iter().any(|receipt| receipt.engine == *engine))
    {
        let by_hand = engine
            .usual_config()
            .ok()
            .and_then(attribute)
            .is_some_and(|text| text.contains("gpushim"));
        let name = engine.name();
        findings.push(match by_hand {
            true => Finding::ok("engines", format!("{name}'s configuration names gpushim")),
            false => Finding::warning(
                "engines",
                format!("{name} does not know gpushim"),
                format!("sudo gpushimctl install {name}"),
            ),
        });
    }
    findings
}
