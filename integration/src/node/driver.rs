//! A stand-in NVIDIA driver: its files, and what its kernel module shows.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memchr::memmem;
use serde_json::json;

use super::char_device;
use crate::machines::Machine;
use crate::shell::{built, copy_program, link, write, write_program};

pub const VERSION: &str = "570.124.06";
/// From the range that Linux keeps for local use, so that no real driver is behind it.
pub const UVM_MAJOR: u64 = 120;

const OTHER_PROGRAMS: [&str; 6] = [
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

pub fn library_dir(root: &Path) -> PathBuf {
    root.join(format!("usr/lib/{ARCH}-linux-gnu"))
}

/// A library with no content but its soname.
pub fn empty_library(soname: &str) -> Result<Vec<u8>> {
    rename(include_bytes!(env!("EMPTY_LIBRARY")), env!("EMPTY_LIBRARY_SONAME"), soname)
}

/// `libnvidia-ml.so.1` or `libcuda.so.1`, describing `machine`.
pub fn working_library(soname: &str, machine: &Machine, version: &str) -> Result<Vec<u8>> {
    let mut library =
        rename(&fs::read(built("libstandin_driver.so")?)?, "libnvidia-ml.so.1", soname)?;
    library.push(0);
    library.extend(json!({ "version": version, "gpus": machine.gpus }).to_string().bytes());
    Ok(library)
}

fn rename(library: &[u8], old: &str, new: &str) -> Result<Vec<u8>> {
    let at = memmem::find(library, old.as_bytes()).context("the library has no soname")?;
    let mut renamed = library.to_vec();
    renamed[at..at + old.len()].fill(0);
    renamed[at..at + new.len()].copy_from_slice(new.as_bytes());
    Ok(renamed)
}

pub fn install_files(machine: &Machine, version: &str, root: &Path) -> Result<()> {
    let install = |file: &str, soname: &str, content: Vec<u8>| {
        let path = library_dir(root).join(file);
        write_program(&path, content)?;
        let name = path.file_name().context("no file name")?;
        if name != soname { link(name, path.with_file_name(soname)) } else { Ok(()) }
    };
    for stem in ["libnvidia-ml", "libcuda"] {
        let soname = format!("{stem}.so.1");
        install(
            &format!("{stem}.so.{version}"),
            &soname,
            working_library(&soname, machine, version)?,
        )?;
    }
    let listed = include_str!("../../driver-libraries.txt").replace("VERSION", version);
    for (file, soname) in
        listed.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' '))
    {
        install(file, soname, empty_library(soname)?)?;
    }
    copy_program(built("nvidia-smi")?, root.join("usr/bin/nvidia-smi"))?;
    OTHER_PROGRAMS.iter().try_for_each(|name| write_program(root.join("usr/bin").join(name), ""))
}

pub fn load_module(machine: &Machine, version: &str, uvm_major: u64) -> Result<()> {
    let _ = fs::remove_dir_all("/sys/module/nvidia");
    write("/sys/module/nvidia/version", format!("{version}\n"))?;
    let banner = format!(
        "NVRM version: NVIDIA UNIX Open Kernel Module for {ARCH}  {version}  Release Build\n"
    );
    write("/proc/driver/nvidia/version", banner)?;
    for gpu in &machine.gpus {
        let information = format!(
            "Model: \t\t {}\nGPU UUID: \t {}\nDevice Minor: \t {}\n",
            gpu.model, gpu.uuid, gpu.minor
        );
        write(format!("/proc/driver/nvidia/gpus/{}/information", gpu.pci), information)?;
        char_device(format!("/dev/nvidia{}", gpu.minor), 195, gpu.minor)?;
    }
    char_device("/dev/nvidiactl", 195, 255)?;
    char_device("/dev/nvidia-modeset", 195, 254)?;
    char_device("/dev/nvidia-uvm", uvm_major, 0)?;
    char_device("/dev/nvidia-uvm-tools", uvm_major, 1)
}
