//! Reading a running container's process through `/proc`.
//!
//! The container controls its files and its environment, so nothing read here is ever executed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use gpushim_cdi::bundle::Env;
use gpushim_core::wire::state::ContainerState;
use gpushim_host::log::PassOver;
use gpushim_host::system::rootfs::Root;
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::fstat;
use nix::sys::statvfs::fstatvfs;
use procfs::net::InterfaceDeviceStatus;
use procfs::process::{LimitValue, Limits};
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

pub struct Process {
    pub pid: u32,
    pub root: Root,
    /// The state that gpushim saved for the container, if gpushim edited it.
    pub state: Option<ContainerState>,
}

/// A container's `/dev/shm`.
pub struct Shm {
    /// The device and inode numbers, which are equal for containers that share the directory.
    pub identity: (u64, u64),
    pub bytes: u64,
}

/// The path of `file` in the `/proc` directory of process `pid`.
pub fn proc_path(pid: u32, file: &str) -> PathBuf {
    format!("/proc/{pid}/{file}").into()
}

/// Parses `file` in the `/proc` directory of process `pid`.
pub fn read_proc<T: FromRead>(pid: u32, file: &str) -> Option<T> {
    T::from_file(proc_path(pid, file)).pass_over(format_args!("cannot read /proc/{pid}/{file}"))
}

pub fn cgroups_of(pid: u32) -> Vec<ProcessCGroup> {
    read_proc(pid, "cgroup").map(|ProcessCGroups(cgroups)| cgroups).unwrap_or_default()
}

impl Process {
    /// The variables in their original order, which decides the value of one that is set twice.
    pub fn environment(&self) -> Result<Env> {
        let bytes = fs::read(proc_path(self.pid, "environ"))
            .context("cannot read its environment; try sudo")?;
        Ok(Env(String::from_utf8_lossy(&bytes).split('\0').map(String::from).collect()))
    }

    /// The bytes that each interface but the loopback has received and sent.
    pub fn interface_bytes(&self) -> BTreeMap<String, [u64; 2]> {
        let Some(InterfaceDeviceStatus(interfaces)) = read_proc(self.pid, "net/dev") else {
            return BTreeMap::new();
        };
        interfaces
            .into_iter()
            .filter(|(name, _)| name != "lo")
            .map(|(name, status)| (name, [status.recv_bytes, status.sent_bytes]))
            .collect()
    }

    /// The soft limit on locked memory, formatted for display.
    pub fn memlock(&self) -> Option<String> {
        let limits: Limits = read_proc(self.pid, "limits")?;
        Some(match limits.max_locked_memory.soft_limit {
            LimitValue::Unlimited => "unlimited".into(),
            LimitValue::Value(bytes) => format!("{} KiB", bytes >> 10),
        })
    }

    pub fn shm(&self) -> Option<Shm> {
        let read = || {
            let dir = self.root.find("/dev/shm".as_ref())?;
            let (stat, filesystem) = (fstat(&dir)?, fstatvfs(&dir)?);
            let bytes = filesystem.blocks() * filesystem.fragment_size();
            nix::Result::Ok(Shm { identity: (stat.st_dev, stat.st_ino), bytes })
        };
        read().pass_over(format_args!("cannot read /dev/shm of process {}", self.pid))
    }

    /// The identity of one of the process's namespaces, such as `net:[4026531840]`.
    pub fn namespace(&self, kind: &str) -> Option<String> {
        let link = proc_path(self.pid, "ns").join(kind);
        let target = link.read_link().pass_over(format_args!("cannot read {}", link.display()))?;
        Some(target.display().to_string())
    }

    /// The host name, which only root can read. Other users get the identity of the UTS namespace,
    /// which is enough to tell that two containers share a host name.
    pub fn host_name(&self) -> Option<String> {
        let path = proc_path(self.pid, "ns/uts");
        let read = move || {
            setns(File::open(path)?, CloneFlags::CLONE_NEWUTS)?;
            anyhow::Ok(nix::unistd::gethostname()?.into_string().ok())
        };
        // A separate thread joins the namespace, so that this thread stays in the host's.
        let name = thread::spawn(read).join().ok().and_then(|name| {
            name.pass_over(format_args!("cannot read the host name of process {}", self.pid))?
        });
        name.or_else(|| self.namespace("uts"))
    }

    pub fn is_alive(&self) -> bool {
        proc_path(self.pid, "root").exists()
    }
}
