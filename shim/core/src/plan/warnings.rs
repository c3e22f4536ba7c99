//! Leaving a container's warnings in its environment, where its standard error cannot show them.

use gpushim_cdi::bundle::Env;

use super::model::Plan;
use crate::container::{engine, kubernetes};
use crate::start::Start;
use crate::wire::decision::{Decision, WARNINGS_VARIABLE, join_warnings};

/// Adds warnings that were raised outside the planner, such as by a probe.
pub fn add(start: &Start, plan: &mut Plan, texts: &[String]) {
    if !texts.is_empty() {
        plan.decisions.extend(texts.iter().map(|text| Decision::from_warning(text)));
        set_variable(start, plan);
    }
}

/// Passes on the warnings of a container that has no request. A bundle that a user keeps stays as it is.
pub fn keep_without_request(start: &Start, plan: &mut Plan) {
    if engine::made_bundle(&start.container.dir) || start.caller.is_enroot {
        set_variable(start, plan);
    }
}

pub(super) fn set_variable(start: &Start, plan: &mut Plan) {
    plan.edits.env.retain(|entry| Env::split(entry).0 != WARNINGS_VARIABLE);
    // `podman run` shows the warnings in a container's state, and only an edited container has state.
    let needs_state = plan.changes_nothing()
        && engine::is_podmans_or_crios(&start.container.dir)
        && !kubernetes::is_pod(&start.container.bundle);
    let is_shown = start.shows_warnings() && !needs_state;
    let value = if is_shown { String::new() } else { join_warnings(&plan.decisions) };
    // An image or a job's environment can carry the warnings of another container.
    let inherited =
        [start.container.env(WARNINGS_VARIABLE), start.caller.env.get(WARNINGS_VARIABLE)];
    let is_stale = inherited.into_iter().flatten().any(|old| !old.is_empty());
    if !value.is_empty() || (is_stale && !plan.changes_nothing()) {
        plan.edits.env.push(format!("{WARNINGS_VARIABLE}={value}"));
    }
}
