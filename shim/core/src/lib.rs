//! Deciding what a container gets. This crate uses no file, clock, process, environment or system
//! call: `gpushim-host` reads the host and passes in what it found.
//!
//! A container's start goes through these modules in order:
//!
//! 1. [`request`] reads what the container asks for.
//! 2. [`policy`] checks that against what it may have.
//! 3. [`facts`] holds what was read from the host for that request.
//! 4. [`plan`] chooses the devices, and gives a reason for each choice.
//! 5. [`lower`] turns the plan into adjustments to the container.
//! 6. [`apply`] writes those into a bundle, an exec's process, enroot's files or a CDI spec.

#![forbid(unsafe_code)]

pub mod apply;
pub mod caller;
pub mod container;
pub mod facts;
pub mod loader_cache;
pub mod lower;
pub mod plan;
pub mod policy;
pub mod request;
pub mod restore;
pub mod scheduler;
pub mod start;
pub mod text;
pub mod vendor;
pub mod wire;
