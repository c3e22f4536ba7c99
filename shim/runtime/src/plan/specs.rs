//! The edits of the CDI devices that spec files define.

use gpushim_cdi::Hook;

use super::{Inputs, Plan};

pub(super) fn add(plan: &mut Plan, inputs: &Inputs) {
    for problem in &inputs.specs.problems {
        plan.warn("a CDI spec was skipped", problem);
    }
    // An engine that reads CDI itself may have applied the same names. Nodes, mounts and variables
    // replace their earlier selves, but a hook would run twice.
    let hooks = &inputs.container.bundle.hooks;
    let is_new = |hook: &Hook| {
        !hooks.at(hook.hook_name).iter().any(|old| old.path == hook.path && old.args == hook.args)
    };
    for device in &inputs.specs.defined {
        let mut edits = device.edits.clone();
        edits.hooks.retain(is_new);
        plan.edits.append(edits);
        plan.note(device.name.to_string(), format!("defined in {}", device.file.display()));
    }
}
