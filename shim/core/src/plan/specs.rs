//! The edits of the CDI devices that spec files define.

use gpushim_cdi::Hook;

use super::draft::Draft;

pub fn add(draft: &mut Draft) {
    let specs = &draft.facts.specs;
    for problem in &specs.problems {
        draft.warn("a CDI spec was skipped", problem);
    }
    // An engine that reads CDI itself may have applied the same names. Applying a device node, a mount
    // or a variable again does no harm, but a hook would run twice.
    let hooks = &draft.container.bundle.hooks;
    let is_new = |hook: &Hook| {
        !hooks.at(hook.hook_name).iter().any(|old| old.path == hook.path && old.args == hook.args)
    };
    for device in &specs.defined {
        let mut edits = device.edits.clone();
        edits.hooks.retain(is_new);
        draft.plan.edits.append(edits);
        draft.note(&device.name, format!("defined in {}", device.file.display()));
    }
}
