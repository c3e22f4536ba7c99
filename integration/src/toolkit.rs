//! Sets up nvidia-container-runtime in its fastest mode: CDI, from a spec made ahead of time.

use std::path::Path;

use anyhow::Result;

use crate::shell::{self, run, write};

pub fn settings(runtime: &str) -> String {
    format!("[nvidia-container-runtime]\nmode = \"cdi\"\nruntimes = [{runtime:?}]\n")
}

pub fn install(runtime: &Path) -> Result<()> {
    for name in ["nvidia-ctk", "nvidia-cdi-hook"] {
        shell::install(runtime.with_file_name(name), Path::new("/usr/bin").join(name))?;
    }
    shell::install(runtime, "/usr/bin/nvidia-container-runtime")?;
    write("/etc/nvidia-container-runtime/config.toml", settings("runc"))?;
    // The peer's hook fails if a container's /proc lacks this file, so it is removed for both.
    std::fs::remove_file("/proc/driver/nvidia/params")?;
    // The stand-in for libnvidia-sandboxutils is empty, so nvidia-ctk must not call it.
    run(
        "nvidia-ctk cdi generate --feature-flag disable-nvsandboxutils --output /var/run/cdi/nvidia.yaml",
    )?;
    Ok(())
}
