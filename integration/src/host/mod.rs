//! Laying out a simulated host, in a mount namespace that is already private.

pub mod amd;
pub mod driver;
pub mod network;
pub mod sysfs;

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};

use crate::isolate::Cgroup;
use crate::machines::{FAST_INTERFACE, Machine};
use crate::shell::{
    Outcome, SCRATCH, built, command, install, link, mount, overlay, product, write,
};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const CONFIG: &str = "/etc/gpushim/config.toml";

pub const VIDEO_GROUP: u32 = 44;
pub const RENDER_GROUP: u32 = 109;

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
    for hosts_own in ["/etc/cdi", "/etc/gpushim", "/etc/docker", "/etc/containerd"] {
        let _ = fs::remove_dir_all(hosts_own);
    }
    basic_devices()?;
    sysfs::build(cgroups)?;
    network::build(machine)?;
    add_hardware(machine)?;
    install_programs()?;
    write(CONFIG, config())
}

/// Takes gpushim off the node, for a test of what puts it there.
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

/// The node's configuration, which offers its RoCE interface.
pub fn config() -> String {
    format!("[[network]]\ninterface = \"{FAST_INTERFACE}\"\nsubnet = \"{}\"\n", network::SUBNET)
}

/// With no driver behind it, the node gives `ENXIO` where a cgroup that denies it gives `EPERM`.
pub fn char_device(path: impl AsRef<Path>, major: u64, minor: u64) -> Result<()> {
    let path = path.as_ref();
    write(path, "")?;
    fs::remove_file(path)?;
    mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))
        .with_context(|| format!("cannot make {}", path.display()))?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o666))?)
}

fn group_device(path: &str, major: u64, minor: u64, group: u32) -> Result<()> {
    char_device(path, major, minor)?;
    chown(path, None, Some(group))?;
    Ok(fs::set_permissions(path, PermissionsExt::from_mode(0o660))?)
}

/// What the set-up scripts have unpacked as `name`.
pub fn tool(name: &str) -> Result<PathBuf> {
    let dir =
        built("simnode")?.ancestors().nth(2).context("no target folder")?.join("tools").join(name);
    anyhow::ensure!(dir.exists(), "{name} is missing; run integration/test.sh");
    Ok(dir)
}

/// Installs the packages that were unpacked as `name` on this node alone.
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

fn basic_devices() -> Result<()> {
    mount("tmpfs", "/dev", "mode=755")?;
    for (name, major, minor) in [
        ("null", 1, 3),
        ("zero", 1, 5),
        ("full", 1, 7),
        ("random", 1, 8),
        ("urandom", 1, 9),
        ("tty", 5, 0),
    ] {
        char_device(format!("/dev/{name}"), major, minor)?;
    }
    mount("devpts", "/dev/pts", "newinstance,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "")?;
    mount("mqueue", "/dev/mqueue", "")?;
    write("/dev/log", "")?;
    link("pts/ptmx", "/dev/ptmx")?;
    link("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        link(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Puts the machine's enroot on the node, with a copy of its configuration in `/etc/enroot`.
pub(crate) fn add_enroot(program: &Path) -> Result<()> {
    let prefixes = program.ancestors().skip(2).map(|prefix| prefix.join("etc/enroot"));
    if let Some(own) =
        prefixes.into_iter().find(|dir| dir.exists()).filter(|dir| dir != Path::new("/etc/enroot"))
    {
        command("cp -aT").arg(own).arg("/etc/enroot").succeed()?;
    }
    let dir = program.parent().context("no folder")?.display();
    let script = format!(
        "#!/bin/sh\nPATH=$PATH:'{dir}' ENROOT_SYSCONF_PATH=/etc/enroot exec '{}' \"$@\"\n",
        program.display()
    );
    crate::shell::write_program("/usr/local/sbin/enroot", script)
}

/// The product, and whatever the set-up scripts have unpacked into `target/tools`.
fn install_programs() -> Result<()> {
    for name in ["gpushim", "gpushimctl"] {
        install(product(name)?, Path::new("/usr/local/bin").join(name))?;
    }
    for (from, to) in [("bin", "/usr/local/bin"), ("cni", "/opt/cni/bin")] {
        for tool in tool(from).into_iter().flat_map(fs::read_dir).flatten().flatten() {
            link(tool.path(), Path::new(to).join(tool.file_name()))?;
        }
    }
    Ok(())
}
