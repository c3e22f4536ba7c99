//! Checks that gpushim is installed into the host's engines, and that each install still works.

use anyhow::Result;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::attribute;

use super::finding::Finding;
use crate::caller::is_root;
use crate::install::{Engine, Receipt, detect, receipt_store};
use crate::shell;

pub fn check() -> Vec<Finding> {
    let receipts = match read_receipts() {
        Ok(receipts) => receipts,
        Err(error) => {
            return vec![Finding::fault(
                "engines",
                format!("{error:#}"),
                "sudo gpushimctl install",
            )];
        }
    };
    let mut findings: Vec<_> = receipts.iter().map(check_install).collect();
    // Only root can read the system's receipts, so only root can tell that an engine has none.
    if is_root() {
        for engine in detect::engines() {
            if !receipts.iter().any(|receipt| receipt.engine == engine) {
                findings.push(check_without_receipt(engine));
            }
        }
    }
    findings
}

fn read_receipts() -> Result<Vec<Receipt>> {
    receipt_store::all()?.into_iter().collect()
}

fn check_install(receipt: &Receipt) -> Finding {
    let Receipt { engine, config, options, .. } = receipt;
    let Some(problem) = receipt_store::problem(receipt) else {
        return Finding::ok("engines", format!("{engine} is set up in {}", config.display()));
    };
    let sudo = if is_root() { "sudo " } else { "" };
    let fix =
        format!("{sudo}gpushimctl install {engine} {options} --config {}", shell::quote(config));
    Finding::fault("engines", format!("{engine}: {problem}"), fix)
}

/// An engine without a receipt may have been configured by hand.
fn check_without_receipt(engine: Engine) -> Finding {
    let config =
        detect::default_config(engine).pass_over(format_args!("cannot locate {engine}'s file"));
    if config.and_then(attribute).is_some_and(|text| text.contains("gpushim")) {
        return Finding::ok("engines", format!("{engine}'s configuration names gpushim"));
    }
    Finding::warning(
        "engines",
        format!("{engine} is not set up to use gpushim"),
        format!("sudo gpushimctl install {engine}"),
    )
}
