//! Simulated GPU hosts for the demo, the tests and the benchmark.
//!
//! A node is a set of private namespaces with device nodes, sysfs, procfs and driver files at their
//! real paths. Everything else in it is real, and the product cannot tell the difference.

pub mod bundle;
pub mod containerd;
pub mod docker;
pub mod enroot;
pub mod host;
pub mod image;
pub mod isolate;
pub mod kubernetes;
pub mod machines;
pub mod podman;
pub mod report;
pub mod shell;
pub mod slurm;
pub mod user;
pub mod vm;
