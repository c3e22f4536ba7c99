//! Checks that the hooks of a CDI spec can run.

use gpushim_cdi::{Hook, HookStage, Spec};
use gpushim_core::wire::toolkit_hook::Task;
use gpushim_host::probe::hooks::is_missing;

/// Why a hook of the spec would stop a container, if one would.
pub fn why_broken(spec: &Spec) -> Option<String> {
    without_program(spec).find_map(|hook| {
        let missing = format!("its hook's program {} is missing", hook.path.display());
        match task_of(hook) {
            Some(Ok(_)) => None,
            Some(Err(error)) => Some(format!("{missing}, and gpushim cannot stand in: {error:#}")),
            None => Some(missing),
        }
    })
}

/// Why gpushim would skip a hook of the spec that it stands in for, if it would.
pub fn why_skipped(spec: &Spec) -> Option<String> {
    without_program(spec).find_map(|hook| match task_of(hook) {
        Some(Ok(Task::Unknown(reason))) => Some(reason),
        _ => None,
    })
}

fn task_of(hook: &Hook) -> Option<anyhow::Result<Task>> {
    Task::parse_at(hook.hook_name, &hook.path, &hook.args)
}

fn without_program(spec: &Spec) -> impl Iterator<Item = &Hook> {
    let device_edits = spec.devices.iter().map(|device| &device.container_edits);
    let hooks = device_edits.chain([&spec.container_edits]).flat_map(|edits| &edits.hooks);
    // The program of a `startContainer` hook is in the container.
    hooks.filter(|hook| hook.hook_name != HookStage::StartContainer && is_missing(&hook.path))
}
