//! The low-level runtime that we stand in front of.

use std::convert::Infallible;
use std::env;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpushim_config::{Config, words};
use serde_json::Value;

use super::line::CommandLine;
use crate::plan::Plan;
use crate::subprocess;
use crate::sys::{is_same_file, programs_in};

/// Searched before PATH: Podman calls `delete` with none, and must reach the same runtime.
const SYSTEM_DIRS: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

pub struct Runtime(pub PathBuf);

impl Runtime {
    pub fn find(line: &CommandLine, config: &Config) -> Result<Self> {
        let called_as = line.args.first().and_then(|name| Path::new(name).file_name());
        let wrapped = called_as.and_then(|name| name.as_bytes().strip_prefix(b"gpushim-"));
        let mut names: Vec<&Path> = config.runtimes.iter().map(PathBuf::as_path).collect();
        if let Some(name) = wrapped.map(OsStr::from_bytes) {
            // `runtimes` may say where that one is.
            names.retain(|listed| listed.is_absolute() && listed.file_name() == Some(name));
            names.push(name.as_ref());
        }

        let path = env::var_os("PATH").unwrap_or_default();
        let dirs = || SYSTEM_DIRS.iter().map(PathBuf::from).chain(env::split_paths(&path));
        // Where `runc` is a link to us, we would loop for ever.
        let mut programs = names.iter().flat_map(|name| programs_in(dirs(), name));
        programs.find(|path| !is_same_file(path, "/proc/self/exe")).map(Self).with_context(|| {
            format!(
                "found no low-level runtime (looked for {}); install it, or set `runtimes` in {}",
                words::join(names.iter().map(|name| name.display()), ", "),
                config.path.display()
            )
        })
    }

    /// Becomes the runtime, which so inherits our ID, files, signal state and environment.
    pub fn exec(&self, line: &CommandLine) -> Result<Infallible> {
        let args = line.args.iter().skip(1).map(AsRef::as_ref);
        let args = std::iter::once(self.0.as_os_str()).chain(args);
        let args = args.map(|arg| CString::new(arg.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        nix::unistd::execv(&args[0], &args)
            .with_context(|| format!("cannot run {}", self.0.display()))
    }

    /// `None` if it knows no such container.
    pub fn state(&self, id: &str, root: Option<&Path>) -> Option<Value> {
        let root = root.iter().flat_map(|root| ["--root".as_ref(), root.as_os_str()]);
        serde_json::from_str(&self.ask(root.chain(["state".as_ref(), id.as_ref()]))?).ok()
    }

    /// runc, crun and youki keep a folder for each container, so most IDs need no asking.
    pub fn may_know(&self, id: &str, root: Option<&Path>) -> bool {
        let usual = || Path::new("/run").join(self.0.file_name().unwrap_or_default());
        root.map_or_else(usual, PathBuf::from).join(id).exists()
    }

    /// Fails for a plan that it would carry out only in part.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        ensure!(
            plan.edits.net_devices.is_empty() || self.moves_interfaces(),
            "a CDI device moves an interface (netDevices), which {} would ignore; use runc 1.4 or \
             later, or a current crun or youki",
            self.0.display()
        );
        Ok(())
    }

    /// Whether it acts on `linux.netDevices`, which older runtimes ignore in silence.
    fn moves_interfaces(&self) -> bool {
        let features = self.ask(["features".as_ref()]).unwrap_or_default();
        let features: Value = serde_json::from_str(&features).unwrap_or_default();
        // youki does, and leaves it out of its features.
        let youki_version = || {
            let version = self.ask(["--version".as_ref()])?;
            let mut parts =
                version.strip_prefix("youki version")?.trim_start_matches([':', ' ']).split('.');
            Some((parts.next()?.parse::<u32>().ok()?, parts.next()?.parse::<u32>().ok()?))
        };
        features["linux"]["netDevices"]["enabled"] == true || youki_version() >= Some((0, 8))
    }

    fn ask<'a>(&self, args: impl IntoIterator<Item = &'a OsStr>) -> Option<String> {
        let Output { status, stdout, .. } =
            subprocess::run(Command::new(&self.0).args(args), &[], Duration::from_secs(10)).ok()?;
        status.success().then(|| String::from_utf8_lossy(&stdout).into_owned())
    }
}
