//! A running container's process. Its files and environment are its own to write, so they are only
//! ever read as data.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpushim::command::Runtime;
use gpushim::record::{Record, Records};
use gpushim::rootfs::Root;
use gpushim::subprocess;
use gpushim::sys::{attribute, can_read, names_in};
use gpushim_cdi::DeviceNode;
use gpushim_cdi::bundle::Env;
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::{fstat, makedev};
use nix::sys::statvfs::fstatvfs;

use crate::caller::on_path;
use crate::output;

/// The `gpushimctl` command that runs `probe`.
pub const PROBE_COMMAND: &str = "probe-nodes";
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Process {
    pub pid: u32,
    pub root: Root,
    /// gpushim gave it its nodes, each with a rule that lets it be opened.
    edited: bool,
}

impl Process {
    pub fn find(name: &str) -> Result<(Self, Option<Record>)> {
        let mut records = Records::under(None).map(|records| records.all()).unwrap_or_default();
        let as_pid = name.parse().ok().filter(|pid| {
            proc(*pid, "").exists() && !records.iter().any(|record| record.id == name)
        });
        let pid = match as_pid {
            Some(pid) => Some(pid),
            None => {
                by_record(name, &records)?.or_else(|| by_cgroup(name)).or_else(|| by_engine(name))
            }
        };
        let pid = pid.with_context(|| {
            format!(
                "found no running container {name:?}; give its ID or a PID, as its owner or as root"
            )
        })?;
        let cgroups = attribute(proc(pid, "cgroup")).unwrap_or_default();
        records.retain(|record| record.id == name || names_container(&cgroups, &record.id, true));
        let root = Root::open(&proc(pid, "root"))
            .with_context(|| format!("cannot look into process {pid}; try sudo"))?;
        Ok((Self { pid, root, edited: !records.is_empty() }, records.pop()))
    }

    pub fn environment(&self) -> Result<Env> {
        let bytes =
            fs::read(proc(self.pid, "environ")).context("cannot read its environment; try sudo")?;
        Ok(Env(String::from_utf8_lossy(&bytes).split('\0').map(String::from).collect()))
    }

    /// Those of the host's `nodes` that it has and that its cgroup lets it open.
    pub fn open_nodes<'a>(
        &self,
        nodes: impl Iterator<Item = &'a DeviceNode>,
    ) -> Result<Vec<DeviceNode>> {
        let is_there = |node: &&DeviceNode| {
            let found = self.root.find(&node.path).and_then(fstat);
            found.is_ok_and(|found| {
                found.st_rdev == makedev(node.major.cast_unsigned(), node.minor.cast_unsigned())
            })
        };
        let mut present: Vec<DeviceNode> = nodes.filter(is_there).cloned().collect();
        // A Slurm task can have every node, and the right to one. Only a process in its cgroup can tell.
        if let Some(cgroup) = self.device_cgroup().filter(|_| !self.edited && !present.is_empty()) {
            let mut command = Command::new(subprocess::own_path()?);
            command.arg(PROBE_COMMAND).arg(cgroup).args(present.iter().map(DeviceNode::on_host));
            let output = subprocess::run(&mut command, &[], PATIENCE)?;
            if let Ok(open) = serde_json::from_slice::<Vec<PathBuf>>(&output.stdout) {
                present.retain(|node| open.iter().any(|path| path == node.on_host()));
            }
        }
        Ok(present)
    }

    fn device_cgroup(&self) -> Option<PathBuf> {
        let text = attribute(proc(self.pid, "cgroup"))?;
        let path_in = |hierarchy: &str| {
            text.lines().find_map(|line| line.split_once(hierarchy)).map(|(_, path)| path)
        };
        let v1 = path_in(":devices:").map(|path| format!("/sys/fs/cgroup/devices{path}"));
        v1.or_else(|| Some(format!("/sys/fs/cgroup{}", path_in("0::")?))).map(PathBuf::from)
    }

    /// What each interface has received and sent.
    pub fn interface_bytes(&self) -> BTreeMap<String, [u64; 2]> {
        let text = attribute(proc(self.pid, "net/dev")).unwrap_or_default();
        let counters = text.lines().filter_map(|line| {
            let (name, counters) = line.split_once(':')?;
            let counter = |column| counters.split_whitespace().nth(column)?.parse().ok();
            Some((name.trim().to_owned(), [counter(0)?, counter(8)?]))
        });
        counters.filter(|(name, _)| name != "lo").collect()
    }

    pub fn memlock(&self) -> Option<String> {
        let text = attribute(proc(self.pid, "limits"))?;
        let soft = text
            .lines()
            .find_map(|line| line.strip_prefix("Max locked memory"))?
            .split_whitespace()
            .next()?;
        Some(soft.parse().map_or(soft.into(), |bytes: u64| format!("{} KiB", bytes >> 10)))
    }

    /// What tells its `/dev/shm` from another, and the size of that.
    pub fn shm(&self) -> Option<(String, u64)> {
        let dir = self.root.find("/dev/shm".as_ref()).ok()?;
        let (folder, filesystem) = (fstat(&dir).ok()?, fstatvfs(&dir).ok()?);
        Some((
            format!("{}:{}", folder.st_dev, folder.st_ino),
            filesystem.blocks() * filesystem.fragment_size(),
        ))
    }

    pub fn namespace(&self, kind: &str) -> Option<String> {
        Some(proc(self.pid, "ns").join(kind).read_link().ok()?.display().to_string())
    }

    /// Only root can read it. For anyone else, the namespace stands for it.
    pub fn host_name(&self) -> Option<String> {
        let path = proc(self.pid, "ns/uts");
        let read = move || {
            setns(File::open(path).ok()?, CloneFlags::CLONE_NEWUTS).ok()?;
            nix::unistd::gethostname().ok()?.into_string().ok()
        };
        thread::spawn(read).join().ok().flatten().or_else(|| self.namespace("uts"))
    }

    pub fn is_alive(&self) -> bool {
        proc(self.pid, "root").exists()
    }
}

/// Joins `cgroup`, and prints those of `nodes` that can be opened from there.
pub fn probe(cgroup: &Path, nodes: &[PathBuf]) -> Result<()> {
    fs::OpenOptions::new()
        .write(true)
        .open(cgroup.join("cgroup.procs"))
        .and_then(|mut file| std::io::Write::write_all(&mut file, b"0"))?;
    output::json(&nodes.iter().filter(|node| can_read(node)).collect::<Vec<_>>())
}

fn proc(pid: u32, file: &str) -> PathBuf {
    format!("/proc/{pid}/{file}").into()
}

fn by_record(name: &str, records: &[Record]) -> Result<Option<u32>> {
    let exact = records.iter().any(|record| record.id == name);
    let named = records.iter().filter(|record| {
        if exact { record.id == name } else { is_id(name) && record.id.starts_with(name) }
    });
    let pid_of = |record: &Record| {
        let state =
            Runtime(record.runtime.clone()).state(&record.id, record.runtime_root.as_deref())?;
        u32::try_from(state["pid"].as_u64()?).ok().filter(|pid| *pid > 0)
    };
    let pids: Vec<u32> = named.filter_map(pid_of).collect();
    ensure!(
        pids.len() < 2,
        "{} containers match {name:?}; give more of the ID, or a PID",
        pids.len()
    );
    Ok(pids.first().copied())
}

/// A name such as "db" must not be taken for the start of an ID.
fn is_id(name: &str) -> bool {
    name.len() >= 8
}

fn names_container(cgroups: &str, id: &str, whole: bool) -> bool {
    // conmon has a cgroup of its own, named for the container.
    let parts = cgroups.split(['/', '\n']).filter(|part| !part.contains("conmon"));
    let mut ids = parts.flat_map(|part| {
        [part, part.trim_end_matches(".scope").rsplit(['-', ':']).next().unwrap_or(part)]
    });
    ids.any(|found| found == id || !whole && is_id(id) && found.starts_with(id))
}

/// The oldest process in a cgroup that is named for the container.
fn by_cgroup(id: &str) -> Option<u32> {
    let pids = names_in("/proc").into_iter().filter_map(|name| name.parse().ok());
    let inside = pids.filter(|pid| {
        attribute(proc(*pid, "cgroup")).is_some_and(|text| names_container(&text, id, false))
    });
    let started = |pid: &u32| {
        attribute(proc(*pid, "stat"))?.rsplit(") ").next()?.split(' ').nth(19)?.parse::<u64>().ok()
    };
    inside.filter_map(|pid| Some((started(&pid)?, pid))).min().map(|(_, pid)| pid)
}

fn by_engine(name: &str) -> Option<u32> {
    ["docker", "podman"].into_iter().filter_map(on_path).find_map(|engine| {
        let mut command = Command::new(engine);
        command.args(["container", "inspect", "--format", "{{.State.Pid}}", "--", name]);
        let output = subprocess::run(&mut command, &[], PATIENCE).ok()?;
        str::from_utf8(&output.stdout).ok()?.trim().parse().ok().filter(|pid| *pid > 0)
    })
}
