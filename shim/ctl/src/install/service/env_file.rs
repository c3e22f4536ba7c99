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
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    /// `value` with a backslash before each character in `special`.
    fn escape(value: &str, special: &str) -> String {
        let escape = |c| special.contains(c).then_some('\\').into_iter().chain([c]);
        value.chars().flat_map(escape).collect()
    }

    proptest! {
        #[test]
        fn every_way_of_writing_a_value_gives_that_value(
            assignments in vec(("[A-Z_]{1,4}", "([-a=#;$\"'\\\\é ]{0,8}[a-z])?", 0..3), 0..4),
            space in "[ \t]{0,2}",
            filler in select(vec!["", "\n", "# A='no\n", " ; A=\"no\n", "no assignment\n"]),
            line_end in select(vec!["\n", "\r\n"]),
        ) {
            let mut text = String::new();
            for (name, value, style) in &assignments {
                let value = match style {
                    0 => format!("\"{}\"", escape(value, "\"\\$")),
                    1 => format!("'{}'", value.replace('\'', "'\"'\"'")),
                    _ => escape(value, "\"'\\ "),
                };
                text += &format!("{filler}{space}{name}{space}={space}{value}{space}\n");
            }
            let expected: Vec<_> =
                assignments.into_iter().map(|(name, value, _)| (name, value)).collect();
            prop_assert_eq!(parse(&text.replace('\n', line_end)), expected);
        }
    }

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
