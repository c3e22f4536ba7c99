//! A planner's decision, as the log and `explain` show it and as container state keeps it.

use std::fmt;

use gpushim_config::words;
use serde::{Deserialize, Serialize};

use crate::text::one_line;

/// The variable that holds a container's warnings, where its standard error cannot show them.
pub const WARNINGS_VARIABLE: &str = "GPUSHIM_WARNINGS";
const SEPARATOR: &str = " | ";
/// A warning can quote a user's text, and the kernel refuses to start a program with a huge variable.
const MAX_WARNINGS_BYTES: usize = 8192;

/// One choice in a plan, with its reason.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Decision {
    pub subject: String,
    pub reason: String,
    /// The container gets less than its user may expect.
    pub warning: bool,
}

impl Decision {
    /// The warning that is displayed as `text`.
    pub fn from_warning(text: &str) -> Self {
        let parts = text.split_once(": ").filter(|(_, reason)| !reason.is_empty());
        let (subject, reason) = parts.unwrap_or((text, ""));
        Self { subject: subject.into(), reason: reason.into(), warning: true }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &*self.reason {
            "" => f.write_str(&self.subject),
            reason => write!(f, "{}: {reason}", self.subject),
        }
    }
}

/// The value of `WARNINGS_VARIABLE`. It is one line, because enroot cannot set a longer value.
pub fn join_warnings(decisions: &[Decision]) -> String {
    let warnings = decisions.iter().filter(|decision| decision.warning);
    let lines = warnings.map(|warning| one_line(&warning.to_string()).replace('|', "/"));
    let mut value = words::join(lines, SEPARATOR);
    if let Some((end, _)) = value.char_indices().find(|(at, _)| *at >= MAX_WARNINGS_BYTES) {
        value.replace_range(end.., "...");
    }
    value
}

/// The warnings in a value of `WARNINGS_VARIABLE`.
pub fn split_warnings(value: &str) -> Vec<Decision> {
    value.split(SEPARATOR).filter(|text| !text.is_empty()).map(Decision::from_warning).collect()
}
