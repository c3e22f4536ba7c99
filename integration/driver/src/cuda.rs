//! The part of the CUDA driver API that enumerates devices.

use std::env;
use std::ffi::c_int;

use crate::host::{Gpu, HOST, can_open};

const SUCCESS: c_int = 0;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const UNKNOWN: c_int = 999;

/// `CUDA_VISIBLE_DEVICES` is read up to its first entry that names nothing.
fn visible() -> Vec<&'static Gpu> {
    let devices = |gpu: &'static Gpu| match gpu.mig.is_empty() {
        true => std::slice::from_ref(gpu),
        false => &gpu.mig_handles,
    };
    // CUDA does not count a lost GPU, so the ordinals after it shift.
    let gpus: Vec<_> = HOST.gpus.iter().filter(|gpu| !gpu.lost).collect();
    let all: Vec<_> = gpus.iter().copied().flat_map(devices).collect();
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else { return all };
    let find = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => gpus.get(index).and_then(|gpu| devices(gpu).first()),
        Err(_) => all.iter().copied().find(|gpu| entry.len() > 4 && gpu.uuid.starts_with(entry)),
    };
    list.split(',').map_while(find).collect()
}

/// Gives the driver's major version, by which a test tells one copy of this library from another.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDriverGetVersion(version: *mut c_int) -> c_int {
    *version = HOST.version[..3].parse().expect("a version");
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> c_int {
    match (can_open("/dev/nvidiactl") && can_open("/dev/nvidia-uvm"), visible().is_empty()) {
        (false, _) => UNKNOWN,
        (true, true) => NO_DEVICE,
        (true, false) => SUCCESS,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetUuid(uuid: *mut [u8; 16], ordinal: c_int) -> c_int {
    let Some(gpu) = visible().get(ordinal as usize).copied() else { return INVALID_DEVICE };
    let digits = gpu.uuid["GPU-".len()..].replace('-', "");
    *uuid = u128::from_str_radix(&digits, 16).expect("a UUID").to_be_bytes();
    SUCCESS
}
