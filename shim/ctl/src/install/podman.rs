use anyhow::Result;
use serde_json::json;

use super::Setup;
use super::change::Change;
use super::settings::{Format, Key};

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let keys = [Key::new(&["engine", "runtimes"]), Key::new(&["engine", "runtime"])];
    let usage = format!(
        "Use it with: podman --runtime {} run --annotation gpushim/gpus=0 IMAGE",
        setup.name
    );
    Ok((
        vec![setup.register(Format::Toml, keys, &[], &json!([setup.program]), Vec::new())],
        vec![usage],
    ))
}
