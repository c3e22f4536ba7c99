//! One planner for each engine. A planner turns the install's options and facts about the host
//! into changes to files. It reads nothing itself, so it is tested without root or an engine.

pub mod containerd;
mod cri;
pub mod crio;
pub mod docker;
pub mod enroot;
pub mod k3s;
pub mod podman;
pub mod slurm;
mod types;

pub use self::types::{Options, Plan, TomlFile};
