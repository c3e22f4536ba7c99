//! `gpushimctl install` and `uninstall`.
//!
//! An install has four steps, which `command` runs in order:
//!
//! 1. `gather` reads what an engine's planner needs to know about the host: the daemon's flags
//!    through `service`, and every file that it loads through `sources`.
//! 2. The planner, in `plan`, decides from those facts alone what the files should contain.
//! 3. `edit` applies each change to a file's contents, and `staging` keeps the results in memory.
//! 4. `receipt_store` saves the edits so that `undo` can take them out, and the files are written.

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
pub mod health;
mod key;
mod locate;
mod plan;
mod receipt;
pub mod receipt_store;
mod registration;
mod report;
mod service;
mod sources;
mod staging;
#[cfg(test)]
mod tests;
mod undo;

pub use self::args::{Args, Common};
pub use self::command::{install, uninstall};
pub use self::engine::Engine;
pub use self::receipt::Receipt;
