//! Podman: a runtime in a drop-in file of `containers.conf`.

use serde_json::json;

use super::common::{Options, Plan};
use crate::install::format::Format;
use crate::install::key::Key;
use crate::install::registration::Registration;

pub fn plan(options: &Options) -> Plan {
    let registration = Registration {
        format: Format::Toml,
        runtimes: Key::new(&["engine", "runtimes"]),
        name: options.name.into(),
        // The whole entry is a list of paths to try.
        program: Key::new(&[]),
        default: Key::new(&["engine", "runtime"]),
    };
    let change = options.register(registration, &json!([options.program]), Vec::new());
    let usage = format!(
        "Use it with: podman --runtime {} run --annotation gpushim/gpus=0 IMAGE",
        options.name
    );
    Plan { changes: vec![change], notes: vec![usage] }
}
