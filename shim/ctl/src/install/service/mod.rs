//! How an engine's daemon is started. Its flags choose its files, and can conflict with them.

mod env_file;
mod find;
mod launch;
mod unit;

pub use self::find::{launch, restart_command};
pub use self::launch::{Flag, Launch};
