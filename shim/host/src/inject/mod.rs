//! Putting the driver into a container.
//!
//! The driver gets a separate directory, in which each of its files is bind-mounted from the host.
//! Links and loader settings in the image then lead programs to that directory.

pub mod compat;
pub mod enroot;
mod fill;
mod hide_gpus;
mod layout;
mod links;
mod loader;
mod overmount;
mod parallel;
pub mod runtime;
pub mod toolkit;
