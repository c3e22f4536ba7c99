//! Helpers for files, mounts and commands, whose errors name the path or the command.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::MsFlags;

/// A directory in memory, which ends with the simulated host.
pub const SCRATCH: &str = "/run/sim";

/// Returns the path of a file that cargo built beside the running program.
pub fn built(name: &str) -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let found = program.ancestors().skip(1).take(2).map(|dir| dir.join(name));
    let mut found = found.filter(|path| !path.parent().is_some_and(|dir| dir.ends_with("deps")));
    found.find(|path| path.exists()).with_context(|| {
        format!("{name} is not built; run `cargo build --workspace`, or integration/test.sh")
    })
}

/// Returns the path of `gpushim` or `gpushimctl`: in the directory that `SIMNODE_PRODUCT_DIR`
/// names, or else beside the running program.
pub fn product(name: &str) -> Result<PathBuf> {
    const VARIABLE: &str = "SIMNODE_PRODUCT_DIR";
    let Some(dir) = std::env::var_os(VARIABLE) else { return built(name) };
    let path = Path::new(&dir).join(name);
    ensure!(
        path.is_absolute() && path.exists(),
        "{VARIABLE}={} must be the absolute path of a directory with {name} in it",
        dir.display()
    );
    Ok(path)
}

/// Makes an empty directory with a unique name in `SCRATCH`.
pub fn scratch_dir(prefix: &str) -> Result<PathBuf> {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let number = COUNT.fetch_add(1, Ordering::Relaxed);
    let dir = Path::new(SCRATCH).join(format!("{prefix}-{}-{number}", std::process::id()));
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

/// Removes any file at `path`, and makes the directories above it.
fn clear(path: &Path) -> Result<()> {
    let _ = fs::remove_file(path);
    let dir = path.parent().context("no directory")?;
    fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    clear(path)?;
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_program(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    write(&path, content)?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    let from = from.as_ref();
    write_program(to, fs::read(from).with_context(|| format!("cannot read {}", from.display()))?)
}

/// Mounts a program where a package would put it. A copy in memory would start more slowly.
pub fn install(from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
    write(&to, "")?;
    bind(from, to)
}

pub fn link(target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    clear(path)?;
    std::os::unix::fs::symlink(target, path)
        .with_context(|| format!("cannot link {}", path.display()))
}

pub fn mount(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)?;
    nix::mount::mount(Some(kind), target, Some(kind), MsFlags::empty(), Some(options))
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

pub fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let (source, target) = (source.as_ref(), target.as_ref());
    if !target.exists() {
        fs::create_dir_all(target)?;
    }
    nix::mount::mount(
        Some(source),
        target,
        None::<&str>,
        MsFlags::MS_BIND | MsFlags::MS_REC,
        None::<&str>,
    )
    .with_context(|| format!("cannot bind {} to {}", source.display(), target.display()))
}

/// Shows `lower` at `target`, and keeps every write in the directory that is returned.
pub fn overlay(lower: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<PathBuf> {
    let (upper, work) = (scratch_dir("upper")?, scratch_dir("work")?);
    let [lower, changes, work] = [lower.as_ref(), &upper, &work].map(Path::display);
    mount("overlay", target, &format!("lowerdir={lower},upperdir={changes},workdir={work}"))?;
    Ok(upper)
}

/// Builds a command from a line of plain words, with no shell.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).stdin(Stdio::null());
    command
}

pub fn run(words: &str) -> Result<String> {
    command(words).succeed()
}

pub trait Outcome {
    /// Runs the command, which must succeed, and returns its standard output.
    fn succeed(&mut self) -> Result<String>;
    /// Runs the command, which must fail, and returns its standard error.
    fn fail(&mut self) -> Result<String>;
}

impl Outcome for Command {
    fn succeed(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run {self:?}"))?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        ensure!(output.status.success(), "{self:?}: {}\n{stdout}{stderr}", output.status);
        Ok(stdout.into_owned())
    }

    fn fail(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(
            !output.status.success(),
            "{self:?} succeeded: {}",
            String::from_utf8_lossy(&output.stdout)
        );
        Ok(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}

pub fn on_path(program: impl AsRef<OsStr>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|dir| dir.join(program.as_ref())).find(|path| path.is_file())
}

pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        if Instant::now() > deadline {
            bail!("gave up waiting until {what}");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Calls `work` on `count` threads at once, and returns the results.
pub fn at_once<T: Send>(count: usize, work: impl Fn() -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(&work)).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Starts a daemon, which ends with the host. Returns it, and the file that its output goes to.
pub fn background(command: &mut Command) -> Result<(Child, PathBuf)> {
    let path = scratch_dir("daemon")?.join("log");
    let log = fs::File::create(&path)?;
    let child = command.stdout(log.try_clone()?).stderr(log).spawn();
    Ok((child.with_context(|| format!("cannot run {command:?}; run integration/test.sh"))?, path))
}

/// Starts a daemon, and waits until it is `ready`. If it never is, the error holds its output.
pub fn start_daemon(
    command: &mut Command,
    mut ready: impl FnMut() -> bool,
) -> Result<(Child, PathBuf)> {
    let (mut daemon, log) = background(command)?;
    let _ =
        wait_until("it is ready", || ready() || daemon.try_wait().is_ok_and(|exit| exit.is_some()));
    ensure!(ready(), "{command:?} did not start:\n{}", fs::read_to_string(log)?);
    Ok((daemon, log))
}
