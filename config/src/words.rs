//! Lists and keywords as people type them.

use std::collections::HashSet;
use std::fmt::Display;

use anyhow::{Result, bail, ensure};

/// The longest request value, in bytes: room for 1,500 GPU UUIDs.
const MAX_VALUE_BYTES: usize = 64 * 1024;

/// Splits on commas and white space, dropping repeats and stray separators.
pub fn split(text: &str) -> Result<Vec<&str>> {
    ensure!(text.len() <= MAX_VALUE_BYTES, "the value is longer than {MAX_VALUE_BYTES} bytes");
    let mut seen = HashSet::new();
    Ok(text
        .split(|c: char| c == ',' || c == '\u{feff}' || c.is_whitespace())
        .filter(|word| !word.is_empty() && seen.insert(*word))
        .collect())
}

/// Joins items for a message.
pub fn join<T: Display>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Returns `did you mean "x"? ` if `word` looks like a misspelling of a candidate, else "".
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    // The edit distance takes time in proportion to both lengths, and no real name is this long.
    let word: String = word.chars().take(128).flat_map(char::to_lowercase).collect();
    candidates
        .into_iter()
        .map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, candidate)| *distance <= candidate.len().div_ceil(3))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| format!("did you mean \"{candidate}\"? "))
        .unwrap_or_default()
}

/// A value that is either one keyword or a list of other words.
pub(crate) enum Choice<'a, T> {
    Keyword(T),
    List(Vec<&'a str>),
}

pub(crate) fn choose<'a, T: Clone>(text: &'a str, keywords: &[(&str, T)]) -> Result<Choice<'a, T>> {
    let words = split(text)?;
    ensure!(!words.is_empty(), "the value is empty; give one, such as {}", quoted(keywords));
    let used = |keyword: &str| words.iter().any(|word| word.eq_ignore_ascii_case(keyword));
    let Some((keyword, value)) = keywords.iter().find(|(keyword, _)| used(keyword)) else {
        return Ok(Choice::List(words));
    };
    if let Some(other) = words.iter().find(|word| !word.eq_ignore_ascii_case(keyword)) {
        bail!("\"{keyword}\" cannot be combined with {other:?}; give one or the other");
    }
    Ok(Choice::Keyword(value.clone()))
}

/// Reads a value that can only be one of `keywords`.
pub(crate) fn keyword<T: Clone>(text: &str, keywords: &[(&str, T)]) -> Result<T> {
    match choose(text, keywords)? {
        Choice::Keyword(value) => Ok(value),
        Choice::List(words) => bail!(
            "unknown value {:?}; {}use {}",
            words[0],
            suggestion(words[0], keywords.iter().map(|(keyword, _)| *keyword)),
            quoted(keywords)
        ),
    }
}

fn quoted<T>(keywords: &[(&str, T)]) -> String {
    join(keywords.iter().map(|(keyword, _)| format!("\"{keyword}\"")), " or ")
}
