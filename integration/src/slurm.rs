//! Real slurmctld and slurmd on a simulated host.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::clusters::name_host;
use crate::isolate::REAL_PATH;
use crate::machines::Machine;
use crate::shell::{SCRATCH, background, command, link, run, start_daemon, write};
use crate::user::User;
use crate::{enroot, host};

pub fn start(machine: &Machine, constrain_devices: bool) -> Result<()> {
    host::add_packages("slurm")?;
    // Installing the packages would make these links through Debian's alternatives.
    for name in ["slurmctld", "slurmd", "slurmstepd"] {
        link(format!("{name}-wlm"), format!("/usr/sbin/{name}"))?;
    }
    name_host()?;
    let (dir, gpus) = (format!("{SCRATCH}/slurm"), machine.gpus.len());
    let settings = format!(
        "ClusterName=test\nSlurmctldHost=node\nSlurmUser=root\nAuthType=auth/slurm\nCredType=cred/slurm\n\
         StateSaveLocation={dir}/state\nSlurmdSpoolDir={dir}/spool\nMpiDefault=none\nMailProg=/bin/true\n\
         ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup\nSelectType=select/cons_tres\n\
         SelectTypeParameters=CR_CPU\nGresTypes=gpu\nSlurmdParameters=config_overrides\nReturnToService=2\n\
         NodeName=node CPUs=8 Gres=gpu:{gpus}\nPartitionName=all Nodes=node Default=YES\n"
    );
    write("/etc/slurm/slurm.conf", settings)?;
    write(
        "/etc/slurm/gres.conf",
        format!("AutoDetect=off\nName=gpu File=/dev/nvidia[0-{}]\n", gpus - 1),
    )?;
    let constrain = if constrain_devices { "yes" } else { "no" };
    write("/etc/slurm/cgroup.conf", format!("IgnoreSystemd=yes\nConstrainDevices={constrain}\n"))?;
    write(
        "/etc/slurm/slurm.key",
        std::iter::repeat_with(|| fastrand::u8(..)).take(256).collect::<Vec<_>>(),
    )?;
    run(&format!("install -d {dir}/state {dir}/spool /run/slurm /run/slurmctld"))?;
    run("chmod 600 /etc/slurm/slurm.key")?;

    background(&mut command("slurmctld -D"))?;
    start_daemon(&mut command("slurmd -D"), || {
        run("timeout 2 sinfo --noheader").is_ok_and(|state| state.contains("idle "))
    })?;
    Ok(())
}

/// The name of the container that `add_pyxis` makes, for `srun --container-name`.
pub const PYXIS_CONTAINER: &str = "image";

/// Sets Pyxis up for `user`, with a copy of `image`. Call it before `start`. Returns false unless enroot
/// is on the real machine's `PATH`, and Pyxis is installed under the same prefix.
pub fn add_pyxis(image: &Path, user: &User) -> Result<bool> {
    let path = env::var_os(REAL_PATH).unwrap_or_default();
    let enroots = env::split_paths(&path).filter(|dir| dir.join("enroot").is_file());
    let mut plugins = enroots.map(|dir| dir.with_file_name("lib/slurm/spank_pyxis.so"));
    let Some(plugin) = plugins.find(|plugin| plugin.is_file()) else { return Ok(false) };
    write("/etc/slurm/plugstack.conf", format!("required {}\n", plugin.display()))?;

    // With no settings, enroot keeps its files in the user's directories.
    write("/etc/enroot/enroot.conf", "")?;
    let root = user.home.join(format!(".local/share/enroot/pyxis_{PYXIS_CONTAINER}"));
    enroot::copy_image(image, &root)?;
    run(&format!("chown -hR {0}:{0} {1}", User::ID, user.home.display())).map(|_| true)
}

pub fn srun(user: &User, words: &str) -> Command {
    // The environment is kept small, because `probe` prints it and srun mixes tasks' long lines.
    let kept = format!(
        "PATH={} HOME={} XDG_RUNTIME_DIR=/run/user/{}",
        host::PATH,
        user.home.display(),
        User::ID
    );
    user.command(&format!("env -i {kept} timeout 60 srun {words}"))
}
