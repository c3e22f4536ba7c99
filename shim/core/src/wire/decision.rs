//! A planner's decision, as the log and `explain` show it and as container state keeps it.

use serde::{Deserialize, Serialize};

/// One choice in a plan, with its reason.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Decision {
    pub subject: String,
    pub reason: String,
    /// The container gets less than its user may expect.
    pub warning: bool,
}
