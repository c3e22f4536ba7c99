//! A marked block of lines, for files that are neither JSON nor TOML.
//!
//! Installed files contain these markers, and `uninstall` looks for them, so they must not change.

const BEGIN: &str = "# From here to the end mark, by gpushimctl install";
const END: &str = "# The end of what gpushimctl install wrote";
/// The prefix that comments out an existing line which the block overrides.
pub const DISABLED: &str = "#gpushim# ";

pub fn append(text: &str, lines: &str) -> String {
    let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    format!("{text}{separator}{BEGIN}\n{lines}{END}\n")
}

pub fn is_in(text: &str) -> bool {
    text.contains(BEGIN)
}

/// Removes the block, and restores the lines that were commented out for it.
pub fn remove(text: &str) -> String {
    let Some((head, rest)) = text.split_once(BEGIN) else { return text.into() };
    let Some((_, tail)) = rest.split_once(END) else { return text.into() };
    let tail = tail.trim_start_matches('\r').strip_prefix('\n').unwrap_or(tail);
    format!("{head}{tail}").replace(DISABLED, "")
}
