//! An OCI bundle's `config.json`: a typed view to read, and raw JSON to edit.

mod document;
mod env;
mod file;
mod revert;
pub mod view;

pub(crate) use document::text;
pub use document::{Document, Text};
pub use env::Env;
pub use file::{Bundle, MAX_CONFIG_BYTES};
pub use view::View;
