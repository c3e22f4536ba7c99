use anyhow::Result;
use serde_json::json;

use super::Setup;
use super::change::Change;
use super::settings::{Format, Key};

pub fn plan(setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
    let mut settings =
        vec![(Key::new(&["engine", "runtimes", setup.name]), json!([setup.program]))];
    if setup.default {
        settings.push((Key::new(&["engine", "runtime"]), setup.name.into()));
    }
    let usage = format!(
        "Use it with: podman --runtime {} run --annotation gpushim/gpus=0 IMAGE",
        setup.name
    );
    Ok((vec![Change::Settings(setup.config.into(), Format::Toml, settings)], vec![usage]))
}
