//! Printing for people and for programs.

use std::io::{self, Write};

use anyhow::Result;
use gpushim::command::one_line;
use serde::Serialize;

pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn line(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", one_line(text))?)
}

/// A titled table with its columns aligned, or the title and "none".
pub fn table<const N: usize>(
    title: &str,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    if rows.len() == 1 {
        return line(&format!("{title}: none"));
    }
    line(title)?;
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        line(cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

/// Indices as a request would name them: `0-3,6`.
pub fn ranges(indices: &[String]) -> String {
    let follows = |a: &String, b: &String| a.parse::<usize>().is_ok_and(|a| b.parse() == Ok(a + 1));
    let run = |run: &[String]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.join(","),
    };
    indices.chunk_by(follows).map(run).collect::<Vec<_>>().join(",")
}

/// Lines from a file, which keep their tabs.
pub fn text(text: &str) -> Result<()> {
    let shown = |line: &str| line.split('\t').map(one_line).collect::<Vec<_>>().join("\t");
    Ok(text.lines().try_for_each(|line| writeln!(io::stdout(), "{}", shown(line)))?)
}
