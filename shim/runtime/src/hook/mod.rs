//! The hooks that the low-level runtime calls back. A hook's inputs are in its argument, or in the
//! bundle that that names, so it reads no configuration and depends on no environment.

pub mod driver;
pub(crate) mod enroot;
pub mod toolkit;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::bundle::{MAX_CONFIG_BYTES, view};
use gpushim_cdi::{HookStage, files};
use nix::libc::{S_IFIFO, S_IFMT};
use nix::sys::stat::fstat;
use serde::{Deserialize, Serialize};

use crate::container::Container;
use crate::net::{Attachment, Ledger};
use crate::node::nvidia::{DriverFiles, UnreadFiles};
use crate::plan::DriverMount;
use crate::record::Records;

/// The first argument of a hook. It is a flag, so that it can take no verb from any runtime.
pub const FLAG: &str = "--gpushim-hook";

pub fn is_ours(hook: &gpushim_cdi::Hook) -> bool {
    hook.args.iter().any(|arg| arg == FLAG)
}

/// A runtime ignores a field of `config.json` that it does not know.
pub(crate) const DRIVER_KEY: &str = "io.gpushim.driver";

#[derive(Deserialize)]
struct InBundle {
    #[serde(rename = "io.gpushim.driver")]
    mount: Option<DriverMount>,
}

/// Stored in bundles, and run by whichever release is installed by then: only add to it.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(crate) enum Hook<Files = DriverFiles> {
    /// With no `root`, the hook looks in the bundle for it.
    Driver {
        root: Option<PathBuf>,
        mount: DriverMount<Files>,
    },
    /// As `Driver`, with the mount under `DRIVER_KEY` in this `config.json`. runc encodes and
    /// decodes a hook's arguments many times over, and the list of files would cost a millisecond.
    DriverInBundle {
        root: PathBuf,
        config: PathBuf,
    },
    /// `owner` is the ID of the container that made the namespace, and empty for this one.
    Attach {
        records: Records,
        interfaces: Vec<Attachment>,
        owner: Option<String>,
    },
    Release {
        records: Records,
        interfaces: bool,
    },
}

/// What the runtime writes to a hook's standard input.
#[derive(Deserialize)]
struct State {
    id: String,
    pid: Option<i32>,
    bundle: Option<PathBuf>,
}

impl State {
    fn read() -> Result<Self> {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes)?;
        serde_json::from_slice(&bytes).context("cannot read the container's state")
    }

    fn container(&self) -> Result<Container> {
        Container::open(self.bundle.as_ref().context("the state names no bundle")?)
    }
}

/// runc collects a hook's output in a pipe, where crun and youki drop it. It does not mind a state
/// that is left unread, and can take milliseconds to write it, as it runs Go on one thread by then.
fn is_called_by_runc() -> bool {
    fstat(io::stdout()).is_ok_and(|output| output.st_mode & S_IFMT == S_IFIFO)
}

impl Hook<UnreadFiles> {
    pub fn to_cdi(&self, program: &Path) -> Result<gpushim_cdi::Hook> {
        let hook_name = match self {
            Self::Driver { .. } | Self::DriverInBundle { .. } => HookStage::CreateContainer,
            Self::Attach { .. } => HookStage::CreateRuntime,
            Self::Release { .. } => HookStage::Poststop,
        };
        let args = vec!["gpushim".into(), FLAG.into(), serde_json::to_string(self)?];
        Ok(gpushim_cdi::Hook {
            hook_name,
            path: program.into(),
            args,
            env: Vec::new(),
            timeout: None,
        })
    }
}

impl Hook {
    #[inline(never)]
    pub fn run(argument: &[u8]) -> Result<()> {
        let hook = serde_json::from_slice(argument).context("cannot read the hook's argument");
        let outcome = hook.and_then(Self::carry_out);
        if !is_called_by_runc() {
            // Before 1.17, crun fails if we are gone by the time that it writes the state.
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
        }
        outcome
    }

    fn carry_out(self) -> Result<()> {
        match self {
            Self::Driver { root: Some(root), mount } => driver::install(&root, mount),
            Self::Driver { root: None, mount } => {
                driver::install(&State::read()?.container()?.root, mount)
                    .context("if the driver has changed, run `gpushimctl generate` again")
            }
            Self::DriverInBundle { root, config } => {
                let read = || {
                    let bytes = files::read(&config, MAX_CONFIG_BYTES)?;
                    anyhow::Ok(serde_json::from_str(&view::text_of(&bytes))?)
                };
                let InBundle { mount } =
                    read().with_context(|| format!("cannot read {}", config.display()))?;
                driver::install(
                    &root,
                    mount.context("the bundle changed while it was being started")?,
                )
            }
            Self::Attach { records, interfaces, owner } => {
                let State { id, pid, .. } = State::read()?;
                let namespace = format!("/proc/{}/ns/net", pid.context("the state has no pid")?);
                let owner =
                    owner.map(|owner| records.key(if owner.is_empty() { &id } else { &owner }));
                Ledger::open(&records.state_dir)?.attach(
                    &interfaces,
                    namespace.as_ref(),
                    owner.as_deref(),
                )
            }
            Self::Release { records, interfaces } => {
                let id = State::read()?.id;
                records.remove(&id);
                records.sweep(&id);
                if interfaces {
                    Ledger::open(&records.state_dir)?.release(Some(&records.key(&id)))?;
                }
                Ok(())
            }
        }
    }
}
