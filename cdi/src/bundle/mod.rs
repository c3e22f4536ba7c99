//! An OCI bundle's `config.json`: a typed view to read, and raw JSON to edit.

mod document;
mod entries;
mod env;
mod revert;
mod salvage;
pub mod view;

pub use document::Document;
pub use env::Env;
pub use revert::revert;
pub use salvage::salvage;
pub use view::View;
