//! Printing for people and for programs.

use std::io::{self, IsTerminal, Write};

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
    let rows: Vec<_> =
        std::iter::once(header.map(String::from)).chain(rows).map(Vec::from).collect();
    if rows.len() == 1 {
        return line(&format!("{title}: none"));
    }
    line(title)?;
    grid(&rows)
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

#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// A line whose first `word` is in colour, where a person is looking.
pub fn marked(text: &str, word: &str, colour: Colour) -> Result<()> {
    let plain = !io::stdout().is_terminal()
        || std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let painted = if plain { word.into() } else { format!("\x1b[{}m{word}\x1b[0m", colour as u8) };
    Ok(writeln!(io::stdout(), "{}", one_line(text).replacen(word, &painted, 1))?)
}

/// Rows with their columns aligned.
pub fn grid(rows: &[Vec<String>]) -> Result<()> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    for row in rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}"));
        line(cells.collect::<String>().trim_end())?;
    }
    Ok(())
}
