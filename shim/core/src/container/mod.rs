//! The container that is being started, as its engine describes it.

mod devices;
pub mod engine;
pub mod enroot;
pub mod kubernetes;
pub mod library_dirs;
mod model;
pub mod podman;
pub mod toolkit;

pub use self::model::Container;
