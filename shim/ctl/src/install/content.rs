//! The contents of a file that an install reads or writes.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What is at a path. Receipts store this type.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Content {
    File { text: String, mode: u32 },
    Link(PathBuf),
}

/// The text of a file, a description of a link, or an empty string for a missing file.
pub fn text_of(content: Option<&Content>) -> String {
    match content {
        Some(Content::File { text, .. }) => text.clone(),
        Some(Content::Link(target)) => format!("a link to {}\n", target.display()),
        None => String::new(),
    }
}

/// A file with `text` and the mode of `old`. A new file is readable by everyone.
pub fn with_text(old: Option<&Content>, text: String) -> Content {
    match old {
        Some(Content::File { mode, .. }) => Content::File { text, mode: *mode },
        _ => Content::File { text, mode: 0o644 },
    }
}
