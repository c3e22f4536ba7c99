//! Checks that each interface which the configuration offers can be attached to a container.

use anyhow::Result;
use gpushim::node::network::interfaces;
use gpushim::resolve;
use gpushim_config::Config;

use super::finding::{Finding, problems_or_ok};
use crate::caller::is_root;
use crate::explain::typical_container;
use crate::logging::OkOrLog;
use crate::shell;

/// A `[[network]]` entry that matches no interface is not a fault: it may be meant for other hosts.
pub fn check(config: &Config) -> Vec<Finding> {
    let interfaces = interfaces().ok_or_log("list the interfaces").unwrap_or_default();
    let mut names: Vec<_> = interfaces.into_iter().map(|interface| interface.name).collect();
    names.retain(|name| config.network_for(name).is_some());
    if names.is_empty() || !is_root() {
        return Vec::new();
    }
    let mut faults = Vec::new();
    for name in &names {
        if let Err(error) = plan_attachment(name, config) {
            let (name, config) = (shell::quote(name), shell::quote(&config.path));
            let fix = format!("ip address show {name}; sudoedit {config}");
            faults.push(Finding::fault("interfaces", format!("{error:#}"), fix));
        }
    }
    problems_or_ok(faults, "interfaces", format!("{} can be attached", names.join(", ")))
}

/// Plans a container that asks for `interface`, without starting it.
fn plan_attachment(interface: &str, config: &Config) -> Result<()> {
    let mut container = typical_container(false)?;
    container.caller_env = Default::default();
    container.bundle.annotations.insert("gpushim/net".into(), interface.into());
    resolve(&container, config)?;
    Ok(())
}
