//! CRI-O: a runtime in a drop-in file, modelled on CRI-O's default runtime.

use anyhow::Result;
use serde_json::{Value, json};

use super::common::{Options, Plan, TomlFile};
use crate::install::format::Format;
use crate::install::key::Key;
use crate::install::registration::Registration;

pub struct Facts {
    /// The text of the file to change.
    pub text: String,
    /// CRI-O's other configuration files, in the order in which it reads them.
    pub others: Vec<TomlFile>,
}

pub fn plan(options: &Options, facts: &Facts) -> Result<Plan> {
    let mut documents: Vec<_> = facts.others.iter().map(|file| file.document.clone()).collect();
    documents.push(Format::Toml.parse(&facts.text)?);
    let registration = Registration {
        format: Format::Toml,
        runtimes: Key::new(&["crio", "runtime", "runtimes"]),
        name: options.name.into(),
        program: Key::new(&["runtime_path"]),
        default: Key::new(&["crio", "runtime", "default_runtime"]),
    };

    // The default runtime's entry is copied because, with CRI-O's packages, nothing else says
    // where conmon is.
    let default = registration.default.last_in(&documents).and_then(Value::as_str);
    let mut names = default.into_iter().chain(["crun", "runc"]);
    let model = names.find_map(|name| registration.runtimes.join(&[name]).last_in(&documents));
    let mut entry = model.filter(|model| model.is_object()).cloned().unwrap_or(json!({}));

    let mut notes = vec![options.runtime_class_note()];
    if let Some(path) = entry["runtime_path"].as_str()
        && path.contains("libexec")
    {
        notes.push(format!(
            "To have gpushim call the runtime that came with CRI-O, set runtimes = [{path:?}] in \
             gpushim's configuration."
        ));
    }
    entry["runtime_path"] = options.program.into();
    entry["runtime_type"] = "oci".into();
    entry["runtime_root"] = "/run/gpushim-crio".into();
    Ok(Plan { changes: vec![options.register(registration, &entry, Vec::new())], notes })
}
