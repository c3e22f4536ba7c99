//! The OCI hooks by which the low-level runtime calls gpushim back.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use gpushim_cdi::bundle::Document;
use gpushim_core::container::Container;
use gpushim_core::request::asks_for_gpus_of;
use gpushim_core::text::one_line;
use gpushim_core::vendor::Vendor;
use gpushim_core::wire::driver::DriverMount;
use gpushim_core::wire::hook::{DRIVER_FIELD, Hook};
use gpushim_host::bundle::{Bundle, read_config};
use gpushim_host::inject::runtime::install;
use gpushim_host::log::PassOver;
use gpushim_host::net::Ledger;
use gpushim_host::state::{self, ContainerStore};
use gpushim_host::system::files::is_same_file;
use gpushim_host::system::replace::{Access, replace};
use nix::libc::{S_IFIFO, S_IFMT};
use nix::sys::stat::fstat;
use serde::Deserialize;

/// The OCI state, which the runtime writes to a hook's standard input.
#[derive(Deserialize)]
struct OciState {
    id: String,
    pid: Option<i32>,
    bundle: Option<PathBuf>,
}

impl OciState {
    fn read() -> Result<Self> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        serde_json::from_slice(&bytes).context("cannot read the container's state")
    }

    fn container(&self) -> Result<Container> {
        Ok(Bundle::open(self.bundle.as_ref().context("the state names no bundle")?)?.container)
    }
}

pub fn run(argument: &OsStr) -> Result<()> {
    let hook = serde_json::from_slice(argument.as_encoded_bytes());
    let outcome = hook.context("cannot read the hook's argument").and_then(carry_out);
    // crun before 1.17 fails if the hook exits before the state is written. runc does not mind, and can
    // take milliseconds to write it, so under runc the hook does not wait.
    if !is_called_by_runc() {
        io::copy(&mut io::stdin(), &mut io::sink()).pass_over("standard input");
    }
    outcome
}

/// Runs in place of the prestart hook of NVIDIA's toolkit. gpushim removes that hook from the bundles
/// that it edits, so this is reached only under another runtime, which cannot give GPUs.
pub fn stand_in_for_toolkit() -> Result<()> {
    // Podman's hooks directory can have it called for every container, and most ask for nothing.
    let asks =
        OciState::read().and_then(|state| asks_for_gpus_of(Vendor::Nvidia, &state.container()?));
    ensure!(
        asks.pass_over("cannot read the request") == Some(false),
        "this container asks for GPUs under a runtime that cannot give them; add `--runtime gpushim`, \
         or make that the default with `gpushimctl install docker --default`"
    );
    Ok(())
}

/// crun discards a hook's output, so in that case the error is also kept in a file.
pub fn keep_error_if_unseen(error: &Error) {
    if is_same_file("/proc/self/fd/2", "/dev/null")
        && let Some(dir) = state::dir().pass_over("the state directory")
    {
        let line = one_line(&format!("{error:#}")) + "\n";
        replace(&dir.join("last-hook-error"), line.as_bytes(), Access::PRIVATE)
            .pass_over("last-hook-error");
    }
}

/// runc collects a hook's output in a pipe, while crun and youki discard it.
fn is_called_by_runc() -> bool {
    fstat(io::stdout()).is_ok_and(|output| output.st_mode & S_IFMT == S_IFIFO)
}

fn carry_out(hook: Hook) -> Result<()> {
    match hook {
        Hook::Driver { root: Some(root), mount } => install(&root, mount),
        // Only the hook in a generated CDI spec has no root.
        Hook::Driver { root: None, mount } => install(&OciState::read()?.container()?.root, mount)
            .context("if the driver has changed, run `gpushimctl generate` again"),
        Hook::DriverInBundle { root, config } => install(&root, driver_in(&config)?),
        Hook::Attach { state, interfaces, owner } => {
            let OciState { id, pid, .. } = OciState::read()?;
            let namespace = format!("/proc/{}/ns/net", pid.context("the state has no pid")?);
            let owner = owner.map(|owner| state.key(if owner.is_empty() { &id } else { &owner }));
            Ledger::open(&state.state_dir)?.attach(
                &interfaces,
                namespace.as_ref(),
                owner.as_deref(),
            )
        }
        Hook::Release { state, interfaces } => {
            let id = OciState::read()?.id;
            let store = ContainerStore { location: state };
            store.remove(&id);
            store.remove_abandoned(&id);
            if interfaces {
                let location = &store.location;
                Ledger::open(&location.state_dir)?.release(Some(&location.key(&id)))?;
            }
            Ok(())
        }
    }
}

fn driver_in(config: &Path) -> Result<DriverMount> {
    let bytes = read_config(config)?;
    let mount = Document::parse(&String::from_utf8_lossy(&bytes))
        .and_then(|mut document| document.get::<Option<DriverMount>>(&[DRIVER_FIELD]))
        .with_context(|| format!("cannot read {}", config.display()))?;
    mount.context("the bundle changed while it was being started")
}
