//! Podman: a runtime in a drop-in file of `containers.conf`.

use serde_json::json;

use super::common::{Options, Plan};
use super::layers::layers;
use super::setup::Setup;
use crate::install::engine::Engine;

pub fn plan(options: &Options, setup: &Setup) -> Plan {
    let layers = layers(Engine::Podman, setup, options.name);
    let register = |layer| options.register(layer, &json!([options.program]), Vec::new());
    let usage = format!(
        "Use it with: podman --runtime {} run --annotation gpushim/gpus=0 IMAGE",
        options.name
    );
    Plan { changes: options.targets(&layers).map(register).collect(), notes: vec![usage] }
}
