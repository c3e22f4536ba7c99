//! Lays out a simulated host in a mount namespace that is already private.

pub mod amd;
pub mod debian_driver;
mod dev;
pub mod driver;
pub mod network;
pub mod sysfs;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, umask};

pub use self::dev::{RENDER_GROUP, VIDEO_GROUP, char_device};
use crate::cgroups::Cgroup;
use crate::machines::{FAST_INTERFACE, Machine};
use crate::shell::{
    Outcome, SCRATCH, built, command, copy_program, install, link, mount, overlay, product,
    scratch_dir, write,
};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const CONFIG: &str = "/etc/gpushim/config.toml";

pub fn build(machine: &Machine, cgroups: &[Cgroup]) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    mount("proc", "/proc", "")?;
    mount("tmpfs", "/run", "mode=755")?;
    // A user namespace may mount procfs only while one instance has nothing mounted over it.
    mount("proc", Path::new(SCRATCH).join("proc"), "")?;
    mount("tmpfs", "/proc/driver", "mode=755")?;
    for dir in ["/usr", "/etc", "/opt", "/var"].into_iter().filter(|dir| Path::new(dir).exists()) {
        overlay(dir, dir)?;
    }
    for real_settings in ["/etc/cdi", "/etc/gpushim", "/etc/docker", "/etc/containerd"] {
        let _ = fs::remove_dir_all(real_settings);
    }
    dev::build()?;
    sysfs::build(cgroups)?;
    network::build(machine)?;
    add_hardware(machine)?;
    install_programs()?;
    write(CONFIG, config())
}

/// Removes gpushim from the host, for a test that installs it.
pub fn remove_product() -> Result<()> {
    for program in ["/usr/local/bin/gpushim", "/usr/local/bin/gpushimctl"] {
        nix::mount::umount(program)?;
        fs::remove_file(program)?;
    }
    Ok(fs::remove_dir_all("/etc/gpushim")?)
}

pub fn add_hardware(machine: &Machine) -> Result<()> {
    sysfs::add_devices(machine)?;
    if !machine.gpus.is_empty() {
        driver::install_files(machine, driver::VERSION, Path::new("/"))?;
        driver::load_module(machine, driver::VERSION, driver::UVM_MAJOR)?;
    }
    if machine.amd_gpus.is_empty() { Ok(()) } else { amd::build(machine) }
}

/// Returns the host's configuration, which offers its RoCE interface.
pub fn config() -> String {
    format!("[[network]]\ninterface = \"{FAST_INTERFACE}\"\nsubnet = \"{}\"\n", network::SUBNET)
}

/// Returns the directory that `integration/test.sh` has unpacked as `name`.
pub fn tool(name: &str) -> Result<PathBuf> {
    let dir = built("simnode")?
        .ancestors()
        .nth(2)
        .context("no target directory")?
        .join("tools")
        .join(name);
    anyhow::ensure!(dir.exists(), "{name} is missing; run integration/test.sh");
    Ok(dir)
}

/// Installs the packages that were unpacked as `name` on the simulated host alone.
pub fn add_packages(name: &str) -> Result<()> {
    let dir = tool(name)?;
    for (part, clash) in [("usr", "--remove-destination"), ("etc", "--no-clobber")]
        .into_iter()
        .filter(|(part, _)| dir.join(part).exists())
    {
        command(&format!("cp -dR --preserve=mode {clash}"))
            .arg(dir.join(part))
            .arg("/")
            .succeed()?;
    }
    Ok(())
}

/// Puts the real machine's enroot on the host, with its configuration copied to `/etc/enroot`.
pub(crate) fn add_enroot(program: &Path) -> Result<()> {
    let prefixes = program.ancestors().skip(2).map(|prefix| prefix.join("etc/enroot"));
    if let Some(settings) =
        prefixes.into_iter().find(|dir| dir.exists()).filter(|dir| dir != Path::new("/etc/enroot"))
    {
        command("cp -aT").arg(settings).arg("/etc/enroot").succeed()?;
    }
    let dir = program.parent().context("no directory")?.display();
    let script = format!(
        "#!/bin/sh\nPATH=$PATH:'{dir}' ENROOT_SYSCONF_PATH=/etc/enroot exec '{}' \"$@\"\n",
        program.display()
    );
    crate::shell::write_program("/usr/local/sbin/enroot", script)
}

/// Installs the product, and the engines and CNI plugins that are unpacked in `target/tools`.
fn install_programs() -> Result<()> {
    for name in ["gpushim", "gpushimctl"] {
        install(owned_by_root(product(name)?)?, Path::new("/usr/local/bin").join(name))?;
    }
    for (from, to) in [("bin", "/usr/local/bin"), ("cni", "/opt/cni/bin")] {
        for tool in tool(from).into_iter().flat_map(fs::read_dir).flatten().flatten() {
            link(owned_by_root(tool.path())?, Path::new(to).join(tool.file_name()))?;
        }
    }
    Ok(())
}

/// gpushim runs no program that a user other than root can replace, as the owner of a checkout can. In
/// such a checkout, this returns a copy of each program that gpushim runs.
fn owned_by_root(program: PathBuf) -> Result<PathBuf> {
    const RUN_BY_GPUSHIM: [&str; 6] =
        ["gpushim", "gpushimctl", "host-local", "dhcp", "docker", "youki"];
    let is_users = |path: &Path| path.metadata().is_ok_and(|file| file.uid() != 0);
    let name = RUN_BY_GPUSHIM.into_iter().find(|name| program.ends_with(name));
    let Some(name) = name.filter(|_| program.ancestors().any(is_users)) else { return Ok(program) };
    let copy = scratch_dir("program")?.join(name);
    copy_program(program, &copy).map(|()| copy)
}
