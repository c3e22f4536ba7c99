//! Putting the driver into a container.
//!
//! The driver gets a directory of its own, in which each of its files is bind-mounted from the host.
//! Links and loader settings in the image then lead programs to that directory.

pub mod compat;
mod directory;
pub mod enroot;
mod layout;
mod links;
mod loader;
mod overmount;
mod parallel;
pub mod runtime;
