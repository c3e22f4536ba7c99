//! k3s: a runtime at the end of the template from which k3s generates containerd's configuration.

use anyhow::{Result, bail, ensure};

use super::common::{Options, Plan, TomlFile};
use super::cri;
use crate::install::change::Change;
use crate::install::format::Format;

pub const V2_TEMPLATE: &str = "config.toml.tmpl";
pub const V3_TEMPLATE: &str = "config-v3.toml.tmpl";
/// The file that k3s generates beside the template.
pub const GENERATED_FILE: &str = "config.toml";
/// A template that expands to k3s's built-in configuration.
const BASE_TEMPLATE: &str = "{{ template \"base\" . }}\n";

pub struct Facts {
    /// The text of the template.
    pub text: String,
    /// `GENERATED_FILE`, if it can be read.
    pub generated: Option<TomlFile>,
}

pub fn plan(options: &Options, facts: &Facts) -> Result<Plan> {
    ensure!(!options.default, "--default does not apply to k3s; leave it out");
    let Some(TomlFile { document: generated, .. }) = &facts.generated else {
        bail!(
            "gpushim copies runc's options from k3s's config.toml, which k3s has not written \
             yet; start k3s once"
        );
    };
    let version = if options.config.ends_with(V3_TEMPLATE) { 3 } else { 2 };
    let key = cri::section(version).join(&["runtimes", options.name]);
    let existing = key.get(generated);
    ensure!(
        existing.is_null() || existing["options"]["BinaryName"] == options.program,
        "k3s already defines a runtime named {0}, and would not start with two; remove that \
         runtime's program, or create a RuntimeClass named {0} with the handler gpushim",
        options.name
    );

    let entry = cri::runtime_entry(options, version, std::slice::from_ref(generated));
    let lines = Format::Toml.edit("", &key.flatten(&entry))?;
    let text = if facts.text.trim().is_empty() { BASE_TEMPLATE } else { &facts.text };
    let change = Change::Block { path: options.config.into(), text: text.into(), lines };
    Ok(Plan { changes: vec![change], notes: vec![options.runtime_class_note()] })
}
