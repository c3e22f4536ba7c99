//! Running a command in namespaces and cgroups of its own, which leave with it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{ForkResult, Pid, fork, geteuid};

use crate::host;
use crate::machines::Model;
use crate::shell::{self, built, wait_until};

/// Names the model, for a program that has been started on a node.
const INSIDE: &str = "SIMNODE";

/// A cgroup below the caller's own, and where its hierarchy is mounted.
pub struct Cgroup {
    pub dir: PathBuf,
    pub mount_point: PathBuf,
}

/// Runs `command` on a new node and returns its exit code. The caller must have one thread.
pub fn run(model: Model, command: &mut Command) -> Result<i32> {
    ensure!(geteuid().is_root(), "a simulated host needs root, to make device nodes; use sudo");
    let cgroups = make_cgroups()?;
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    // SAFETY: there is one thread, so the child can do anything.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let code =
            init(model, &cgroups, command).inspect_err(|error| eprintln!("simnode: {error:#}"));
        std::process::exit(code.unwrap_or(1));
    };
    // SAFETY: no handler is installed. Ctrl-C reaches the command, and we stay to clean up.
    unsafe { signal(Signal::SIGINT, SigHandler::SigIgn) }?;
    let code = reap_until(child);
    for cgroup in &cgroups {
        wait_until("the node's cgroups are empty", || remove_cgroup(&cgroup.dir).is_ok())?;
    }
    code
}

/// Starts this program again on a node, and exits with it. Returns if it is on that node already.
pub fn restart_on(model: Model) -> Result<()> {
    if is_inside(model) {
        return Ok(());
    }
    let mut again = Command::new(std::env::current_exe()?);
    std::process::exit(run(model, again.args(std::env::args_os().skip(1)))?)
}

fn is_inside(model: Model) -> bool {
    std::env::var(INSIDE).is_ok_and(|name| name == model.name())
}

/// Runs the calling test on a node of its own, by starting the test program there for that one test.
pub fn on_host<Test: FnOnce() -> Result<()>>(model: Model, test: Test) {
    on_host_as(test_name::<Test>(), model, test);
}

/// The name of the test that the closure `Test` is written in.
pub(crate) fn test_name<Test>() -> &'static str {
    let closure = std::any::type_name::<Test>().trim_end_matches("::{{closure}}");
    closure.split_once("::").map_or(closure, |(_crate, name)| name)
}

pub(crate) fn on_host_as(name: &str, model: Model, test: impl FnOnce() -> Result<()>) {
    if is_inside(model) {
        return test().unwrap_or_else(|error| panic!("{error:#}"));
    }
    let start = || {
        let mut simnode = Command::new(built("simnode")?);
        simnode.arg(model.name()).arg(std::env::current_exe()?).args([
            "--exact",
            name,
            "--include-ignored",
            "--nocapture",
        ]);
        shell::Outcome::succeed(&mut simnode)
    };
    let output = start().unwrap_or_else(|error| panic!("{error:#}"));
    assert!(output.contains(" 1 passed"), "{name} did not run on the node:\n{output}");
    print!(
        "{}",
        output
            .lines()
            .filter(|line| !line.starts_with("test result"))
            .collect::<Vec<_>>()
            .join("\n")
    );
}

/// The node's first process. When it ends, the kernel ends everything that was started there.
fn init(model: Model, cgroups: &[Cgroup], command: &mut Command) -> Result<i32> {
    set_pdeathsig(Signal::SIGKILL)?;
    for cgroup in cgroups {
        fs::write(cgroup.dir.join("cgroup.procs"), "0").context("cannot join a cgroup")?;
    }
    let namespaces = CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWIPC
        | CloneFlags::CLONE_NEWUTS
        | CloneFlags::CLONE_NEWCGROUP;
    unshare(namespaces).context("cannot make namespaces")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    host::build(&model.machine(), cgroups)?;

    // The job that started us, and a user's own settings, are no part of the node.
    let foreign = |name: &str| {
        ["GPUSHIM_", "SLURM_", "FLUX_", "CUDA_", "DOCKER_", "XDG_"]
            .iter()
            .any(|p| name.starts_with(p))
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(foreign)) {
        command.env_remove(name);
    }
    command.env(INSIDE, model.name()).env("PATH", host::PATH);
    if let Some(enroot) = shell::on_path("enroot") {
        host::add_enroot(&enroot)?;
    }
    let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
    reap_until(Pid::from_raw(child.id().try_into()?))
}

fn reap_until(last: Pid) -> Result<i32> {
    loop {
        match wait()? {
            WaitStatus::Exited(pid, code) if pid == last => return Ok(code),
            WaitStatus::Signaled(pid, signal, _) if pid == last => return Ok(128 + signal as i32),
            _ => {}
        }
    }
}

/// On a hybrid host the node gets the v1 hierarchies alone, as crun refuses a mixture.
fn make_cgroups() -> Result<Vec<Cgroup>> {
    let root = Path::new("/sys/fs/cgroup");
    let unified = root.join("cgroup.controllers").exists();
    let mut cgroups = Vec::new();
    for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
        let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let mount_point = root.join(controllers.trim_start_matches("name="));
        if controllers.is_empty() != unified || !mount_point.exists() {
            continue;
        }
        let parent = mount_point.join(own.trim_start_matches('/'));
        let dir = parent.join(format!("simnode-{:x}", fastrand::u64(..)));
        fs::create_dir(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        if controllers == "cpuset" {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(dir.join(file), fs::read(parent.join(file))?)?;
            }
        }
        cgroups.push(Cgroup { dir, mount_point });
    }
    Ok(cgroups)
}

fn remove_cgroup(dir: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&entry.path())?;
    }
    fs::remove_dir(dir)
}
