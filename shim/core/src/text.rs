//! Making users' text safe to print.

/// Escapes control characters. Messages quote what users wrote, and that must neither start a new
/// log line nor send commands to a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}
