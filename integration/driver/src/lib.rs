//! Stands in for `libnvidia-ml` and `libcuda`. A simulated host appends its description to each
//! copy of this library, so that it travels into a container as the real driver does.
//!
//! As with the real driver, a process sees only the GPUs whose device nodes it can open.

// The functions have NVIDIA's names and NVIDIA's contracts.
#![allow(non_snake_case, clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

mod cuda;
mod host;
mod nvml;
