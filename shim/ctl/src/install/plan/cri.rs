//! gpushim's runtime entry for containerd's CRI plugin, which containerd and k3s both use.

use serde_json::{Value, json};

use super::common::Options;
use crate::install::key::{Key, Setting};
use crate::install::registration::Registration;

const RUNC_SHIM: &str = "io.containerd.runc.v2";

/// The annotations that containerd must pass on. A pod's author writes the pod annotations, and a
/// device plugin writes the container annotations.
const FORWARDED_ANNOTATIONS: [(&str, &str); 2] =
    [("pod_annotations", "gpushim/*"), ("container_annotations", "cdi.k8s.io/*")];
/// gpushim trusts annotations with these prefixes, so a pod's author must not be able to set them.
const TRUSTED_PREFIXES: [&str; 2] = ["cdi.k8s.io/", "io.kubernetes."];

/// The setting that lists runc as containerd's built-in list has it.
pub fn plain_runc(registration: &Registration) -> Setting {
    (registration.runtimes.join(&["runc", "runtime_type"]), RUNC_SHIM.into())
}

/// Builds the entry from the `sections` that containerd merges, in their order.
/// It copies the default runtime's settings, such as `SystemdCgroup`, so that pods run alike.
pub fn runtime_entry(options: &Options, sections: &[&Value]) -> Value {
    let default = Key::new(&["default_runtime_name"]).last_in(sections);
    let names = default.and_then(Value::as_str).into_iter().chain(["runc"]);
    let uses_runc_shim =
        |entry: &Value| entry["runtime_type"].as_str().is_none_or(|shim| shim == RUNC_SHIM);
    let model = names.filter_map(|name| existing_entry(name, sections)).find(uses_runc_shim);

    let mut entry = model.unwrap_or(json!({}));
    if !entry["options"].is_object() {
        entry["options"] = json!({});
    }
    entry["options"]["BinaryName"] = options.program.into();
    entry["runtime_type"] = RUNC_SHIM.into();
    for (key, required) in FORWARDED_ANNOTATIONS {
        let existing = Key::new(&["runtimes", options.name, key]).last_in(sections);
        let existing = existing.and_then(Value::as_array).into_iter().flatten();
        let kept = existing
            .filter_map(Value::as_str)
            .filter(|pattern| *pattern != required && !can_match_trusted(pattern));
        entry[key] = kept.chain([required]).collect();
    }
    entry
}

/// Whether a glob `pattern` could match an annotation with a trusted prefix.
fn can_match_trusted(pattern: &str) -> bool {
    let literal = pattern.split(['*', '?', '[']).next().unwrap_or_default();
    TRUSTED_PREFIXES.iter().any(|prefix| prefix.starts_with(literal) || literal.starts_with(prefix))
}

/// The entry of runtime `name` after containerd has merged `sections` key by key.
fn existing_entry(name: &str, sections: &[&Value]) -> Option<Value> {
    let entries = sections.iter().map(|section| &section["runtimes"][name]);
    entries.filter(|entry| entry.is_object()).cloned().reduce(merge)
}

fn merge(mut earlier: Value, later: Value) -> Value {
    match later {
        Value::Object(fields) if earlier.is_object() => {
            for (name, value) in fields {
                earlier[&name] = merge(earlier[&name].take(), value);
            }
            earlier
        }
        later => later,
    }
}
