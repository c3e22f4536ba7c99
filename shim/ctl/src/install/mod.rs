//! `gpushimctl install` and `uninstall`.
//!
//! An install has four steps, which `command` runs in order:
//!
//! 1. `gather` reads what an engine's planner needs to know about the host.
//! 2. The planner, in `plan`, decides from those facts alone what the files should contain.
//! 3. `edit` applies each change to a file's contents, and `staging` keeps the results in memory.
//! 4. `receipts` saves the edits so that `uninstall` can undo them, and the files are written.

mod args;
mod block;
mod change;
mod command;
mod content;
pub mod detect;
mod disk;
mod edit;
mod engine;
mod format;
mod gather;
mod key;
mod plan;
mod receipt;
pub mod receipt_store;
mod registration;
mod report;
mod staging;
#[cfg(test)]
mod tests;

pub use self::args::{Args, Common};
pub use self::command::{install, uninstall};
pub use self::engine::Engine;
pub use self::receipt::Receipt;
