//! What an image says that it needs of the driver, in `NVIDIA_REQUIRE_*` and
//! `NVIDIA_DRIVER_CAPABILITIES`. Like the toolkit's default mode, gpushim enforces neither.

use std::cmp::Ordering;

use anyhow::{Result, bail};
use gpushim_cdi::bundle::Env;

use super::asked::origin;
use crate::container::Container;

/// The oldest driver that runs each major release of CUDA.
const OLDEST_DRIVERS: [(u32, u32); 4] = [(10, 410), (11, 450), (12, 525), (13, 580)];

/// Each variable that asks for what the driver `version` is known not to give, with the reason.
pub fn unmet(container: &Container, version: &str) -> Vec<(String, String)> {
    let mut unmet = Vec::new();
    const CAPABILITIES: &str = "NVIDIA_DRIVER_CAPABILITIES";
    if let Some(value) = container.env(CAPABILITIES).filter(|value| value.contains("compat32")) {
        let reason = "gpushim gives no 32-bit libraries; remove compat32 if no program needs them";
        unmet.push((origin(CAPABILITIES, value), reason.into()));
    }
    let disable = container.env("NVIDIA_DISABLE_REQUIRE").unwrap_or_default();
    if ["1", "t", "true"].contains(&&*disable.trim().to_ascii_lowercase()) {
        return unmet;
    }
    let driver = numbers(version);
    for entry in container.bundle.process.env.0.iter().filter(|e| e.starts_with("NVIDIA_REQUIRE_"))
    {
        let (name, value) = Env::split(entry);
        // A space means "or", and a comma means "and".
        let may_hold = |option: &str| option.split(',').all(|c| holds(c, &driver) != Some(false));
        let is_unmet = !value.trim().is_empty() && !value.split_whitespace().any(may_hold);
        if is_unmet && container.env(name) == Some(value) {
            let reason = format!(
                "the host's driver {version} does not meet this; use another image or driver, or set \
                 NVIDIA_DISABLE_REQUIRE=true"
            );
            unmet.push((origin(name, value), reason));
        }
    }
    unmet
}

/// Version 1.21 of the toolkit limits a container's GPU memory. Without the limit, the container could
/// take the memory of others that share its GPU.
pub fn refuse_memory_limit(container: &Container) -> Result<()> {
    for name in ["NVIDIA_GPU_MEMORY_LIMIT", "NVIDIA_GPU_MEMORY_REQUEST"] {
        if let Some(value) = container.env(name).filter(|value| !value.trim().is_empty()) {
            bail!(
                "{}: gpushim cannot limit GPU memory; unset the variable, or use MIG",
                origin(name, value)
            );
        }
    }
    Ok(())
}

/// `None` for a constraint that the driver's version does not settle, such as `brand=tesla`.
fn holds(constraint: &str, driver: &[u32]) -> Option<bool> {
    let is_operator = |c: char| "<>=!".contains(c);
    let (property, rest) = constraint.split_at(constraint.find(is_operator)?);
    let (operator, value) = rest.split_at(rest.find(|c| !is_operator(c))?);
    let (wanted, major) = (numbers(value), *driver.first()?);
    let wanted_major = *wanted.first()?;
    match (property, operator) {
        ("cuda", ">=") => {
            let (_, oldest) = OLDEST_DRIVERS.iter().rfind(|(cuda, _)| *cuda <= wanted_major)?;
            (major < *oldest).then_some(false)
        }
        ("driver", _) => {
            let order = driver.iter().take(wanted.len()).cmp(&wanted);
            match operator {
                ">=" => Some(order != Ordering::Less),
                "<" => Some(order == Ordering::Less),
                "<=" => Some(order != Ordering::Greater),
                "=" => Some(order == Ordering::Equal),
                _ => None,
            }
        }
        _ => None,
    }
}

fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|part| part.parse().ok()).collect()
}
