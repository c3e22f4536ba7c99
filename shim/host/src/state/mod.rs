//! What gpushim keeps between two calls, in a directory that is emptied at boot.

mod containers;
mod dir;

pub use self::containers::ContainerStore;
pub use self::dir::{HOST_DIR, dir};
