//! The syntax of a file that `EnvironmentFile=` names, as systemd reads it. No I/O.

use std::iter::Peekable;
use std::str::Chars;

/// The assignments in `text`, in order.
pub fn parse(text: &str) -> Vec<(String, String)> {
    let text = with_line_feeds(text);
    let mut chars = text.chars().peekable();
    let mut assignments = Vec::new();
    while let Some(first) = chars.find(|c| !c.is_whitespace()) {
        let is_comment = matches!(first, '#' | ';');
        let mut name = String::from(first);
        while let Some(c) = chars.next_if(|c| *c != '\n' && (is_comment || *c != '=')) {
            name.push(c);
        }
        if chars.next() == Some('=') {
            assignments.push((name.trim_end().into(), value(&mut chars)));
        }
    }
    assignments
}

/// systemd ends a line at a carriage return too.
pub fn with_line_feeds(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Quotes count only before the first unquoted character. A quoted value can span lines.
fn value(chars: &mut Peekable<Chars>) -> String {
    let mut value = String::new();
    loop {
        while chars.next_if(|c| matches!(c, ' ' | '\t')).is_some() {}
        let Some(quote) = chars.next_if(|c| matches!(c, '"' | '\'')) else { break };
        while let Some(c) = chars.next().filter(|c| *c != quote) {
            let is_escape = c == '\\' && quote == '"';
            match chars.next_if(|next| is_escape && "\"\\`$\n".contains(*next)) {
                Some('\n') => {}
                escaped => value.push(escaped.unwrap_or(c)),
            }
        }
    }
    while let Some(c) = chars.next().filter(|c| *c != '\n') {
        value.extend(if c == '\\' { chars.next().filter(|c| *c != '\n') } else { Some(c) });
    }
    value.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_systemd_reads_them() {
        for (text, expected) in [
            ("A=--x y \n", "--x y"),
            ("# A=no\n; A=no\n\n  A = \"--x y\"\r\n", "--x y"),
            ("A=\"--x \\\n--y \\\"z\\\"\"", "--x --y \"z\""),
            ("A='--x\n--y'\n", "--x\n--y"),
            ("A=--x \\\n--y=\"z\"\n", "--x --y=\"z\""),
            ("# no\rA=--x\r", "--x"),
            ("no assignment\nA=", ""),
        ] {
            assert_eq!(parse(text), [("A".into(), expected.into())], "{text:?}");
        }
    }
}
