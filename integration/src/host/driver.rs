//! A stand-in NVIDIA driver: its files, and its module's entries in `/proc`, `/sys` and `/dev`.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memchr::memmem;
use serde_json::json;

use super::dev::char_device;
use crate::machines::Machine;
use crate::shell::{SCRATCH, bind, built, copy_program, link, write, write_program};

pub const VERSION: &str = "570.124.06";
/// Linux keeps this major for local use, so no real driver is behind it.
pub const UVM_MAJOR: u64 = 120;

pub const CAPS_MAJOR: u64 = 122;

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

/// Returns a library with no content but its soname.
pub fn empty_library(soname: &str) -> Result<Vec<u8>> {
    rename(include_bytes!(env!("EMPTY_LIBRARY")), env!("EMPTY_LIBRARY_SONAME"), soname)
}

/// Returns a `libnvidia-ml.so.1` or `libcuda.so.1` that reports the GPUs of `machine`.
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

/// Makes NVML and CUDA report `machine`. The libraries are rewritten in place, because gpushim
/// would take new files for a new driver and discover again.
pub fn describe(machine: &Machine) -> Result<()> {
    ["libnvidia-ml", "libcuda"].iter().try_for_each(|stem| {
        let path = library_dir(Path::new("/")).join(format!("{stem}.so.{VERSION}"));
        Ok(fs::write(path, working_library(&format!("{stem}.so.1"), machine, VERSION)?)?)
    })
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
    install_vendor_files(version, root)?;
    copy_program(built("nvidia-smi")?, root.join("usr/bin/nvidia-smi"))?;
    OTHER_PROGRAMS.iter().try_for_each(|name| write_program(root.join("usr/bin").join(name), ""))
}

fn install_vendor_files(version: &str, root: &Path) -> Result<()> {
    let icd = |library: &str| {
        json!({ "file_format_version": "1.0.0", "ICD": { "library_path": library, "api_version": "1.3.0" } }).to_string()
    };
    // As in Red Hat's packages, the Vulkan file names its library by an absolute path on the host.
    let vulkan = library_dir(Path::new("/")).join("libGLX_nvidia.so.0");
    for (path, text) in [
        ("etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1\n".into()),
        ("usr/share/vulkan/icd.d/nvidia_icd.json", icd(&vulkan.to_string_lossy())),
        ("usr/share/glvnd/egl_vendor.d/10_nvidia.json", icd("libEGL_nvidia.so.0")),
        ("usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json", icd("libnvidia-egl-gbm.so.1")),
        ("usr/share/nvidia/nvoptix.bin", version.into()),
        (&format!("usr/lib/firmware/nvidia/{version}/gsp_ga10x.bin"), version.into()),
    ] {
        write(root.join(path), text)?;
    }
    Ok(())
}

/// Makes `/proc/devices` list the driver, with `nvidia-uvm` at this major or not loaded.
pub fn list_majors(uvm_major: Option<u64>) -> Result<()> {
    let uvm = uvm_major.map(|major| format!("{major} nvidia-uvm\n")).unwrap_or_default();
    let text = format!(
        "Character devices:\n  1 mem\n195 nvidia\n{uvm}{CAPS_MAJOR} nvidia-caps\n123 nvidia-fs\n124 gdrdrv\n\
         125 nvidia-nvswitch\n126 nvidia-caps-imex-channels\n\nBlock devices:\n  7 loop\n"
    );
    let file = Path::new(SCRATCH).join("devices");
    let first = !file.exists();
    fs::write(&file, text)?;
    if first { bind(file, "/proc/devices") } else { Ok(()) }
}

/// Shows `machine`'s MIG devices in `/proc`. Like the real driver, it makes no device nodes.
pub fn list_capabilities(machine: &Machine) -> Result<()> {
    let dir = Path::new("/proc/driver/nvidia/capabilities");
    let _ = fs::remove_dir_all(dir);
    let capability = |path: &str, minor| {
        write(dir.join(path), format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\n"))
    };
    capability("mig/config", 1)?;
    capability("mig/monitor", 2)?;
    for gpu in &machine.gpus {
        fs::create_dir_all(dir.join(format!("gpu{}/mig", gpu.minor)))?;
        for mig in &gpu.mig {
            let instance = format!("gpu{}/mig/gi{}", gpu.minor, mig.instance[0]);
            capability(&format!("{instance}/access"), mig.caps[0])?;
            capability(&format!("{instance}/ci{}/access", mig.instance[1]), mig.caps[1])?;
        }
    }
    Ok(())
}

pub fn load_module(machine: &Machine, version: &str, uvm_major: u64) -> Result<()> {
    let _ = fs::remove_dir_all("/sys/module/nvidia");
    write("/sys/module/nvidia/version", format!("{version}\n"))?;
    let banner = format!(
        "NVRM version: NVIDIA UNIX Open Kernel Module for {ARCH}  {version}  Release Build\n"
    );
    write("/proc/driver/nvidia/version", banner)?;
    write("/proc/driver/nvidia/params", "ModifyDeviceFiles: 1\nDeviceFileMode: 438\n")?;
    list_majors(Some(uvm_major))?;
    list_capabilities(machine)?;
    for gpu in &machine.gpus {
        let information = format!(
            "Model: \t\t {}\nGPU UUID: \t {}\nDevice Minor: \t {}\n",
            gpu.model, gpu.uuid, gpu.minor
        );
        write(format!("/proc/driver/nvidia/gpus/{}/information", gpu.pci), information)?;
        link(
            format!("../../devices/{}", gpu.pci),
            format!("/sys/bus/pci/drivers/nvidia/{}", gpu.pci),
        )?;
        char_device(format!("/dev/nvidia{}", gpu.minor), 195, gpu.minor)?;
    }
    char_device("/dev/nvidiactl", 195, 255)?;
    char_device("/dev/nvidia-modeset", 195, 254)?;
    char_device("/dev/nvidia-uvm", uvm_major, 0)?;
    char_device("/dev/nvidia-uvm-tools", uvm_major, 1)
}
