//! k3s: a runtime at the end of the template from which k3s generates containerd's configuration.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::common::{Options, Plan};
use super::layers::{Layer, layers};
use super::setup::Setup;
use super::{cri, versions};
use crate::install::block;
use crate::install::change::Change;
use crate::install::engine::Engine;
use crate::install::format::Format;

pub const V2_TEMPLATE: &str = "config.toml.tmpl";
pub const V3_TEMPLATE: &str = "config-v3.toml.tmpl";
/// The file that k3s generates beside the template.
pub const GENERATED_FILE: &str = "config.toml";
/// A template that expands to k3s's built-in configuration.
const BASE_TEMPLATE: &str = "{{ template \"base\" . }}\n";
/// The runtimes that k3s defines itself whenever it starts and finds their programs.
const DISCOVERED: [&str; 4] = ["crun", "nvidia", "nvidia-experimental", "nvidia-cdi"];

/// Plans the change to a `template`. `setup` has `GENERATED_FILE` and then its imports.
pub fn plan(options: &Options, template: &str, setup: &Setup) -> Result<Plan> {
    ensure!(!options.default, "--default does not apply to k3s; leave it out");
    let layers = layers(Engine::K3s, setup, options.name);
    let Some((generated, imports)) = layers.split_first() else {
        bail!(
            "gpushim copies runc's options from k3s's config.toml, which k3s has not written \
             yet; start k3s once"
        );
    };
    let template = block::remove(template);
    let text = if template.trim().is_empty() { BASE_TEMPLATE } else { &template };
    ensure_name_is_free(options, text, generated, imports)?;

    // The generated file is of another version if k3s has not started since the template was made.
    let section = versions::section(versions::of_section(generated.file, setup));
    let sections: Vec<_> = setup.files.iter().map(|file| section.get(&file.document)).collect();
    let entry = cri::runtime_entry(options, &sections);
    let version = if options.config.ends_with(V3_TEMPLATE) { 3 } else { 2 };
    let key = versions::section(version).join(&["runtimes", options.name]);
    let mut lines = Format::Toml.edit("", &key.flatten(&entry))?;
    let lists_discovered = text.contains("\"base\"") || text.contains(".ExtraRuntimes");
    if lists_discovered && DISCOVERED.contains(&options.name) {
        // Without this, k3s would no longer start once that runtime's program is installed.
        let is_found = format!("(index .ExtraRuntimes {:?}).RuntimeType", options.name);
        lines = format!("{{{{ if not {is_found} }}}}\n{lines}{{{{ end }}}}\n");
    }
    let change = Change::Block { path: options.config.into(), text: text.into(), lines };
    Ok(Plan { changes: vec![change], notes: vec![options.runtime_class_note()] })
}

/// Whether a line of `template` has the table of the runtime `name`.
pub fn defines(template: &str, name: &str) -> bool {
    plain_lines(template).any(|line| line.ends_with(&format!(".runtimes.{name}]")))
}

pub fn has_default(template: &str, name: &str) -> bool {
    plain_lines(template).any(|line| line == format!("default_runtime_name={name}"))
}

/// A template cannot be parsed as TOML, so its lines are compared without comments and quotes.
fn plain_lines(template: &str) -> impl Iterator<Item = String> {
    let lines = template.lines().filter_map(|line| line.split('#').next());
    lines.map(|line| line.replace(['"', '\'', ' ', '\t'], ""))
}

/// Whether a program in the generated file is gpushim, which may be an earlier install's.
pub fn is_gpushim(program: &Value) -> bool {
    program.as_str().is_some_and(|path| Path::new(path).ends_with("gpushim"))
}

fn ensure_name_is_free(
    options: &Options,
    template: &str,
    generated: &Layer,
    imports: &[Layer],
) -> Result<()> {
    let name = options.name;
    let overrides = |layer: &&Layer| layer.program().as_str().is_some_and(|p| p != options.program);
    let (place, remedy) = if defines(template, name) {
        ("the template".into(), "remove it from there".into())
    } else if let Some(import) = imports.iter().find(overrides) {
        (import.file.path.display().to_string(), "remove it from there".into())
    } else if generated.entry().is_null() || is_gpushim(generated.program()) {
        return Ok(());
    } else if let Some(program) = generated.program().as_str()
        && DISCOVERED.contains(&name)
    {
        // k3s does not start if its default runtime is one that it has not found.
        let setting = if generated.default() == Some(name) {
            "k3s's default-runtime setting and "
        } else {
            ""
        };
        ("k3s".into(), format!("remove {setting}{program} and restart k3s"))
    } else {
        ("k3s".into(), "restart k3s if you have removed it".to_owned())
    };
    bail!(
        "{place} already defines a runtime named {name}, and k3s cannot have two; {remedy}, or \
         choose another --name"
    )
}
