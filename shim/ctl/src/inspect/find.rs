//! Finding a container's process from its ID, its name or a PID.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpushim_core::wire::state::ContainerState;
use gpushim_host::log::PassOver;
use gpushim_host::runtime::Runtime;
use gpushim_host::state::ContainerStore;
use gpushim_host::system::files::names_in;
use gpushim_host::system::rootfs::Root;
use gpushim_host::system::subprocess;
use procfs::process::Stat;

use super::cgroup::{can_be_id_prefix, container_ids};
use super::process::{Process, cgroups_of, proc_path, read_proc};
use crate::caller::on_path;

const ENGINE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn find(name: &str) -> Result<Process> {
    let store = ContainerStore::under(None).pass_over("cannot open the containers' state");
    let states = store.map(|store| store.all()).unwrap_or_default();
    let pid = find_pid(name, &states)?.with_context(|| {
        format!(
            "found no running container {name:?}; give its ID or a PID, as its owner or as root"
        )
    })?;
    let cgroups = cgroups_of(pid);
    let state = states
        .into_iter()
        .rfind(|state| state.id == name || container_ids(&cgroups).any(|id| id == state.id));
    let root = Root::open(&proc_path(pid, "root"))
        .with_context(|| format!("cannot look into process {pid}; try sudo"))?;
    Ok(Process { pid, root, state })
}

fn find_pid(name: &str, states: &[ContainerState]) -> Result<Option<u32>> {
    // A number is a PID, unless it is also the ID of a container.
    let is_known_id = states.iter().any(|state| state.id == name);
    if !is_known_id
        && let Ok(pid) = name.parse()
        && proc_path(pid, "").exists()
    {
        return Ok(Some(pid));
    }
    let matching = states.iter().filter(|state| {
        if is_known_id { state.id == name } else { is_id_or_prefix(name, &state.id) }
    });
    let pids: Vec<u32> = matching.filter_map(ask_runtime).collect();
    ensure!(
        pids.len() < 2,
        "{} containers match {name:?}; give more of the ID, or a PID",
        pids.len()
    );
    Ok(pids.first().copied().or_else(|| search_cgroups(name)).or_else(|| ask_engines(name)))
}

fn is_id_or_prefix(name: &str, id: &str) -> bool {
    id == name || (can_be_id_prefix(name) && id.starts_with(name))
}

/// Asks the low-level runtime for the container's PID, which is 0 once the container has stopped.
fn ask_runtime(container: &ContainerState) -> Option<u32> {
    let runtime = Runtime(container.runtime.clone());
    let state = runtime.state(&container.id, container.runtime_root.as_deref())?;
    u32::try_from(state["pid"].as_u64()?).ok().filter(|pid| *pid > 0)
}

/// Finds the oldest process in a cgroup that is named after the container.
fn search_cgroups(name: &str) -> Option<u32> {
    let mut inside = Vec::new();
    for pid in names_in("/proc").into_iter().filter_map(|entry| entry.parse().ok()) {
        if container_ids(&cgroups_of(pid)).any(|id| is_id_or_prefix(name, id))
            && let Some(stat) = read_proc::<Stat>(pid, "stat")
        {
            inside.push((stat.starttime, pid));
        }
    }
    let (_, oldest) = inside.into_iter().min()?;
    Some(oldest)
}

fn ask_engines(name: &str) -> Option<u32> {
    ["docker", "podman"].into_iter().find_map(|engine| {
        let mut command = Command::new(on_path(engine)?);
        command.args(["container", "inspect", "--format", "{{.State.Pid}}", "--", name]);
        let output = subprocess::run(&mut command, &[], ENGINE_TIMEOUT)
            .pass_over(format_args!("cannot ask {engine} about {name:?}"))?;
        let pid = String::from_utf8_lossy(&output.stdout).trim().parse();
        pid.pass_over(format_args!("cannot get a PID for {name:?} from {engine}"))
            .filter(|pid| *pid > 0)
    })
}
