//! One planner for each engine. A planner turns the install's options and facts about the host
//! into changes to files. It reads nothing itself, so it is tested without root or an engine.

mod common;
pub mod containerd;
mod cri;
pub mod crio;
pub mod docker;
pub mod enroot;
pub mod k3s;
pub mod podman;
pub mod slurm;

pub use self::common::{Options, Plan, TomlFile};
