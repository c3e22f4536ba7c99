//! Standing in for the CDI hooks of NVIDIA's toolkit, on a host that no longer has the toolkit.
//!
//! This needs no permission. The hooks come from the engine or from a spec that was admitted, and
//! gpushim does no more than they would have done.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::HookStage;

use super::model::Plan;
use crate::container::Container;
use crate::facts::specs::SpecDevices;
use crate::request::requirements;
use crate::wire::decision::Decision;
use crate::wire::toolkit_hook::{Task, name_of};

/// The stages at which the toolkit puts its hooks.
pub const STAGES: [HookStage; 2] = [HookStage::CreateRuntime, HookStage::CreateContainer];

/// The toolkit's programs that the container's hooks call. Only these need to be looked for on the host.
pub fn programs<'a>(container: &'a Container, specs: &'a SpecDevices) -> BTreeSet<&'a Path> {
    let called = calls(container, specs).map(|(_, program, _)| program);
    called.filter(|program| name_of(program).is_some()).collect()
}

/// `missing` holds those of `programs` that the host lacks.
pub fn stand_in(
    plan: &mut Plan,
    container: &Container,
    specs: &SpecDevices,
    missing: &[PathBuf],
) -> Result<()> {
    for (stage, program, args) in calls(container, specs) {
        if !missing.iter().any(|other| other == program) {
            continue;
        }
        let Some(task) = Task::parse_at(stage, program, args) else { continue };
        let task = task.with_context(|| {
            format!(
                "{} is missing, and gpushim cannot stand in for it (install NVIDIA's toolkit, or \
                 generate the CDI spec again)",
                program.display()
            )
        })?;
        if task == Task::ApplyCudaMemoryLimits {
            requirements::refuse_memory_limit(container)?;
        }
        let mut decide = |reason, warning| {
            let subject = format!("hook {}", program.display());
            plan.decisions.push(Decision { subject, reason, warning });
        };
        if !plan.stands_in_for.iter().any(|other| other == program) {
            decide("the host has no such program, so gpushim does its work".into(), false);
            plan.stands_in_for.push(program.into());
        }
        // The hook warns too, but a runtime shows the output only of a hook that fails.
        if let Task::Unknown(reason) = task {
            decide(format!("skipped, as {reason}"), true);
        }
    }
    Ok(())
}

/// The stage, the program and the arguments of each hook that the bundle or a spec has at `STAGES`.
fn calls<'a>(
    container: &'a Container,
    specs: &'a SpecDevices,
) -> impl Iterator<Item = (HookStage, &'a Path, &'a [String])> {
    let in_bundle = STAGES.into_iter().flat_map(|stage| {
        container.bundle.hooks.at(stage).iter().map(move |hook| (stage, &*hook.path, &*hook.args))
    });
    let in_specs = specs.defined.iter().flat_map(|device| &device.edits.hooks);
    let in_specs = in_specs.filter(|hook| STAGES.contains(&hook.hook_name));
    in_bundle.chain(in_specs.map(|hook| (hook.hook_name, &*hook.path, &*hook.args)))
}
