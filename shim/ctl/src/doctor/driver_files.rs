//! Checks that discovery has found the parts of NVIDIA's driver that go with its libraries.

use gpushim_core::facts::gpu::Driver;
use gpushim_core::wire::driver::{DriverFiles, Library};

use super::finding::{Finding, problems_or_ok};

const CHECK: &str = "files";
const REDISCOVER: &str = "sudo gpushimctl discover";

/// Each row has an API, the library that implements it, and the directory of the vendor file that
/// registers the library in a container. A compute-only driver lacks both the library and the file.
const REGISTRATIONS: [(&str, &str, &str); 3] = [
    ("Vulkan", "libGLX_nvidia", "/etc/vulkan/icd.d"),
    ("EGL", "libEGL_nvidia", "/usr/share/glvnd/egl_vendor.d"),
    ("OpenCL", "libnvidia-opencl", "/etc/OpenCL/vendors"),
];

pub fn check(driver: &Driver) -> Vec<Finding> {
    let files = &driver.files;
    // An image brings its own libraries for AMD's GPUs.
    if files.libraries.is_empty() {
        return Vec::new();
    }
    let mut missing = Vec::new();
    if !files.programs.iter().any(|program| program.ends_with("nvidia-smi")) {
        missing.push(
            "nvidia-smi was not found, so containers will not have it; install it in /usr/bin"
                .into(),
        );
    }
    if !has_library(files, "libnvidia-ptxjitcompiler") {
        missing.push(format!(
            "libnvidia-ptxjitcompiler.so.{} was not found, so CUDA cannot compile PTX; install it \
             beside libcuda",
            driver.version
        ));
    }
    for (api, library, dir) in REGISTRATIONS {
        if has_library(files, library) && !files.has_data_below(dir) {
            missing.push(format!(
                "no vendor file registers {library}, so {api} will find no GPU in a container; \
                 install the driver's file in {dir}"
            ));
        }
    }
    let problems = missing.into_iter().map(|finding| Finding::warning(CHECK, finding, REDISCOVER));
    let (libraries, programs) = (files.libraries().count(), files.programs.len());
    let found =
        format!("libraries: {libraries}, programs: {programs}, other files: {}", files.data.len());
    problems_or_ok(problems.collect(), CHECK, found)
}

fn has_library(files: &DriverFiles, stem: &str) -> bool {
    files.libraries().any(|(_, Library(name, _))| name.split(".so").next() == Some(stem))
}
