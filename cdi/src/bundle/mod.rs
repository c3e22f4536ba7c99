//! An OCI bundle's `config.json`: a typed view to read, and raw JSON to edit.

mod document;
mod env;
mod file;
mod revert;
pub mod view;

pub use document::Document;
pub(crate) use document::Item;
pub use env::Env;
pub use file::{Bundle, MAX_CONFIG_BYTES};
pub use view::View;
