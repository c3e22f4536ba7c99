//! One planner for each engine. A planner turns the install's options and facts about the host
//! into changes to files. It reads nothing itself, so it is tested without root or an engine.

pub mod audit;
mod common;
pub mod containerd;
mod cri;
pub mod crio;
pub mod docker;
pub mod enroot;
pub mod k3s;
mod layers;
pub mod leftovers;
pub mod podman;
mod setup;
pub mod slurm;
pub mod versions;

pub use self::common::{Options, Plan};
pub use self::setup::{ConfigFile, Release, Setup, strings};
