//! NVIDIA's real userland from Debian's packages, with a stand-in for NVML alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{add_packages, driver};
use crate::machines::Machine;
use crate::shell::{Outcome, command, run, write_program};

const PROGRAM_DIR: &str = "/usr/lib/nvidia/current";

/// Installs and loads the driver on a host that has none, and returns its version.
pub fn install(machine: &Machine) -> Result<String> {
    add_packages("nvidia")?;
    let system_dir = driver::library_dir(Path::new("/"));
    let private_dir = system_dir.join("nvidia/current");
    let nvml = private_dir.join("libnvidia-ml.so.1").canonicalize()?;
    let (_, version) = nvml.to_str().and_then(|path| path.split_once(".so.")).context("no NVML")?;
    write_program(&nvml, driver::working_library("libnvidia-ml.so.1", machine, version)?)?;

    // As in the nvidia-alternative package, each soname and program is a slave of one alternative.
    let mut links = vec![(PathBuf::from("/usr/bin"), Path::new(PROGRAM_DIR).join("nvidia-smi"))];
    for entry in fs::read_dir(&private_dir)? {
        let path = entry?.path();
        if path.is_symlink() {
            links.push((system_dir.clone(), path));
        }
    }
    let mut alternatives = command("update-alternatives --install /usr/lib/nvidia/nvidia nvidia");
    alternatives.args([PROGRAM_DIR, "535"]);
    for (dir, target) in links {
        let name = target.file_name().context("no file name")?;
        let slave = format!("nvidia--{}", name.display());
        alternatives.arg("--slave").arg(dir.join(name)).arg(slave).arg(&target);
    }
    alternatives.succeed()?;
    run("ldconfig")?;
    driver::load_module(machine, version, driver::UVM_MAJOR)?;
    Ok(version.into())
}
