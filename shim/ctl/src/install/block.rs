//! Our lines in a file that has no structure to edit, between marks by which they are found again.

const BEGIN: &str = "# From here to the end mark, by gpushimctl install";
const END: &str = "# The end of what gpushimctl install wrote";
/// Before each of the file's own lines that ours take the place of.
pub const REPLACED: &str = "#gpushim# ";

pub fn append(text: &str, lines: &str) -> String {
    let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    format!("{text}{separator}{BEGIN}\n{lines}{END}\n")
}

pub fn is_in(text: &str) -> bool {
    text.contains(BEGIN)
}

pub fn remove(text: &str) -> String {
    let Some((head, rest)) = text.split_once(BEGIN) else { return text.into() };
    let Some((_, tail)) = rest.split_once(END) else { return text.into() };
    format!("{head}{}", tail.trim_start_matches('\r').strip_prefix('\n').unwrap_or(tail))
        .replace(REPLACED, "")
}
