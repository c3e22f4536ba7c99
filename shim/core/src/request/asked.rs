//! A requested value that remembers where it came from, so that messages can quote the user.

use std::fmt;

/// Its `Display` implementation prints `origin`.
#[derive(Clone, Debug, PartialEq)]
pub struct Asked<T> {
    pub value: T,
    /// The annotation or variable as the user wrote it, such as `gpushim/gpus=0,1`.
    pub origin: String,
}

impl<T> Asked<T> {
    /// Whether it comes from a `gpushim/` annotation or a `GPUSHIM_` variable, which no image can set.
    pub fn is_gpushims_key(&self) -> bool {
        let origin = self.origin.to_ascii_lowercase();
        origin.starts_with("gpushim/") || origin.starts_with("gpushim_")
    }
}

impl<T> fmt::Display for Asked<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.origin.fmt(f)
    }
}

/// Formats `name=value` for a message, cutting a long value short.
pub fn origin(name: &str, value: &str) -> String {
    let value = value.trim();
    match value.char_indices().nth(100) {
        Some((end, _)) => format!("{name}={}...", &value[..end]),
        None => format!("{name}={value}"),
    }
}
