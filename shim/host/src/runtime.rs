//! The low-level runtime, such as runc, that gpushim stands in front of.

use std::convert::Infallible;
use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::ContainerEdits;
use gpushim_config::{Config, words};
use serde_json::Value;

use crate::log::PassOver;
use crate::runtime_state::Kind;
use crate::system::files::is_same_file;
use crate::system::programs::programs_in;
use crate::system::{subprocess, trust};

/// These are searched before PATH. Podman calls `delete` with no PATH, and that call must reach the
/// same runtime as `create` did.
const SYSTEM_DIRS: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Runtime(pub PathBuf);

impl Runtime {
    /// Finds the runtime called `wanted`, or else the first of the configured `runtimes`.
    ///
    /// A runtime that another user can replace serves only the containers that gpushim leaves alone. It
    /// gives way to another copy of itself, but not to another runtime, as it may be a sandbox. Nobody
    /// has chosen the default list, so there any trusted runtime comes first.
    pub fn find(wanted: Option<&OsStr>, config: &Config) -> Result<Self> {
        let names = names(wanted, config);
        let first = installed(&names).next().with_context(|| {
            format!(
                "found no low-level runtime (looked for {}); install it, or set `runtimes` in {}",
                words::join(names.iter().map(|name| name.display()), ", "),
                config.path.display()
            )
        })?;
        let is_trusted = |path: &PathBuf| trust::check(path).pass_over("a runtime").is_some();
        if is_trusted(&first) {
            return Ok(Self(first));
        }
        let is_chosen = config.runtimes != Config::default().runtimes;
        let may_stand_in = |path: &PathBuf| !is_chosen || path.file_name() == first.file_name();
        let trusted = installed(&names).filter(may_stand_in).find(is_trusted);
        Ok(Self(trusted.unwrap_or(first)))
    }

    /// Says why, if `find` has chosen this runtime in the place of another.
    pub fn warn_if_standing_in(&self, wanted: Option<&OsStr>, config: &Config) {
        if let Some(first) = installed(&names(wanted, config)).next()
            && !is_same_file(&first, &self.0)
            && let Err(error) = trust::check(&first)
        {
            let (used, first) = (self.0.display(), first.display());
            tracing::warn!("the runtime is {used}: cannot trust {first}: {error}");
        }
    }

    /// Replaces this process with the runtime, which inherits its PID, files, signal state and
    /// environment. `Command::exec` is not used, because it resets the signal state.
    pub fn exec(&self, args: &[OsString]) -> Result<Infallible> {
        tracing::debug!("handing over to {}", self.0.display());
        let args = std::iter::once(self.0.as_os_str()).chain(args.iter().map(AsRef::as_ref));
        let args = args.map(|arg| CString::new(arg.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        nix::unistd::execv(&args[0], &args)
            .with_context(|| format!("cannot run {}", self.0.display()))
    }

    /// The output of `state`, or `None` if the runtime knows no such container.
    pub fn state(&self, id: &str, root: Option<&Path>) -> Option<Value> {
        let root = root.iter().flat_map(|root| ["--root".as_ref(), root.as_os_str()]);
        let output = self.ask(root.chain(["state".as_ref(), id.as_ref()]))?;
        serde_json::from_str(&output).pass_over("the runtime's state")
    }

    /// Returns `None` for a runtime of an unknown name.
    pub fn kind(&self) -> Option<Kind> {
        Kind::of_program(&self.0)
    }

    /// Fails for edits that this runtime would silently ignore, or if it cannot be trusted with any.
    pub fn check_supports(&self, edits: &ContainerEdits) -> Result<()> {
        trust::check(&self.0).with_context(|| format!("cannot trust {}", self.0.display()))?;
        ensure!(
            edits.net_devices.is_empty() || self.supports_net_devices(),
            "a CDI device moves an interface (netDevices), which {} would ignore; use runc 1.4 or \
             later, or a current crun or youki",
            self.0.display()
        );
        Ok(())
    }

    fn supports_net_devices(&self) -> bool {
        let features = self.ask(["features".as_ref()]).unwrap_or_default();
        let features: Value =
            serde_json::from_str(&features).pass_over("the runtime's features").unwrap_or_default();
        // youki 0.8 supports them, but does not say so in its features.
        features["linux"]["netDevices"]["enabled"] == true || self.youki_version() >= Some((0, 8))
    }

    fn youki_version(&self) -> Option<(u32, u32)> {
        let output = self.ask(["--version".as_ref()])?;
        let version = output.strip_prefix("youki version")?.trim_start_matches([':', ' ']);
        let mut parts = version.split('.');
        Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
    }

    fn ask<'a>(&self, args: impl IntoIterator<Item = &'a OsStr>) -> Option<String> {
        let run = || {
            let output = subprocess::run(Command::new(&self.0).args(args), &[], TIMEOUT)?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        run().pass_over(self.0.display())
    }
}

fn names<'a>(wanted: Option<&'a OsStr>, config: &'a Config) -> Vec<&'a Path> {
    let mut names: Vec<&Path> = config.runtimes.iter().map(PathBuf::as_path).collect();
    if let Some(wanted) = wanted {
        // `runtimes` may give the full path of the wanted one.
        names.retain(|listed| listed.is_absolute() && listed.file_name() == Some(wanted));
        names.push(wanted.as_ref());
    }
    names
}

/// Each program that has one of `names`, in the order of preference.
fn installed(names: &[&Path]) -> impl Iterator<Item = PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs: Vec<_> =
        SYSTEM_DIRS.iter().map(PathBuf::from).chain(env::split_paths(&path)).collect();
    let programs = names.iter().flat_map(move |name| programs_in(dirs.clone(), name));
    // If `runc` is a link to gpushim, running it would loop for ever.
    programs.filter(|path| !is_same_file(path, "/proc/self/exe"))
}
