//! Stands in for `libnvidia-ml` and `libcuda`. A simulated node appends its description to each
//! copy of this library, so that it travels into a container as the real driver does.
//!
//! As with the real one, a process sees only the GPUs whose nodes it can open, in PCI order.

// The functions have NVIDIA's names and NVIDIA's contracts.
#![allow(non_snake_case, clippy::missing_safety_doc, unsafe_op_in_unsafe_fn)]

mod cuda;
mod nvml;

use std::ffi::CStr;
use std::sync::LazyLock;

use nix::libc;
use nix::unistd::{AccessFlags, access};
use serde::Deserialize;

#[derive(Deserialize)]
struct Node {
    version: String,
    gpus: Vec<Gpu>,
}

#[derive(Deserialize)]
struct Gpu {
    uuid: String,
    pci: String,
    model: String,
    minor: u32,
    /// For each link, the PCI address at its other end, or `switch`.
    links: Vec<String>,
}

static NODE: LazyLock<Node> = LazyLock::new(|| {
    // SAFETY: zeroes are a valid `Dl_info`, which dladdr fills with the path of this loaded library.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr((&raw const NODE).cast(), &mut info);
        CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned()
    };
    let library = std::fs::read(path).expect("the library can read itself");
    let description = library.rsplit(|byte| *byte == 0).next().unwrap_or_default();
    let mut node: Node = serde_json::from_slice(description).expect("a description is appended");
    node.gpus.retain(|gpu| can_open(&format!("/dev/nvidia{}", gpu.minor)));
    node
});

fn can_open(path: &str) -> bool {
    access(path, AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
}
