//! `gpushimctl install` and `uninstall`. An engine's module says what its files should hold. This one
//! makes that so, and keeps a receipt by which it can be undone.

mod block;
mod change;
mod containerd;
mod crio;
mod docker;
mod enroot;
mod podman;
mod receipt;
mod registration;
mod settings;
mod slurm;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::change::{Change, Files, State};
pub use self::receipt::Receipt;
use self::registration::Registration;
use self::settings::{Format, Key, Setting};
use crate::caller::{is_root, on_path};
use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Docker,
    Podman,
    Containerd,
    K3s,
    Crio,
    Enroot,
    Slurm,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Make gpushim the engine's default runtime.
    #[arg(long)]
    default: bool,
    /// The name that the engine knows it by. "nvidia" takes the toolkit's place.
    #[arg(long, default_value = "gpushim")]
    name: String,
}

#[derive(clap::Args)]
pub struct Common {
    /// With none, every engine that is found.
    engine: Option<Engine>,
    /// The engine's configuration file, or enroot's folder, where it is not the usual one.
    #[arg(long, value_name = "PATH", requires = "engine")]
    config: Option<PathBuf>,
    /// Show the changes as a diff, and make none.
    #[arg(long)]
    dry_run: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

const EXAMPLES: &str = "Root installs for the system, and anyone else for themselves.

Examples:
  sudo gpushimctl install
  sudo gpushimctl install docker --default
  sudo gpushimctl install containerd --name nvidia --dry-run";

/// What an engine's module works from.
pub struct Setup<'a> {
    config: &'a Path,
    /// The `gpushim` binary.
    program: &'a str,
    name: &'a str,
    default: bool,
    /// As they would be with no earlier install.
    files: &'a Files,
}

#[derive(Serialize)]
struct Outcome {
    engine: Engine,
    changed: Vec<PathBuf>,
    diff: String,
    next: Vec<String>,
}

impl Engine {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// Those on this node that the caller can set up.
    pub fn found() -> Vec<Self> {
        let is_there = |engine: &Self| match engine {
            Self::Docker => on_path("dockerd").is_some() && (is_root() || docker::is_rootless()),
            Self::Podman | Self::Enroot => on_path(&engine.name()).is_some(),
            // Docker brings a containerd that serves no pods.
            Self::Containerd => {
                is_root() && on_path("containerd").is_some() && on_path("kubelet").is_some()
            }
            Self::K3s | Self::Crio => is_root() && on_path(&engine.name()).is_some(),
            Self::Slurm => is_root() && on_path("slurmd").is_some(),
        };
        Self::value_variants().iter().copied().filter(is_there).collect()
    }

    pub fn usual_config(self) -> Result<PathBuf> {
        let system_or_own = |name: &str| {
            anyhow::Ok(
                if is_root() { "/etc".into() } else { user_dir("XDG_CONFIG_HOME", ".config")? }
                    .join(name),
            )
        };
        Ok(match self {
            Self::Docker => system_or_own("docker/daemon.json")?,
            Self::Podman => system_or_own("containers/containers.conf.d/50-gpushim.conf")?,
            Self::Enroot => {
                if is_root() {
                    enroot::system_dir()
                } else {
                    system_or_own("enroot")?
                }
            }
            Self::Containerd => "/etc/containerd/config.toml".into(),
            Self::K3s => containerd::k3s_template(),
            Self::Crio => "/etc/crio/crio.conf.d/99-gpushim.conf".into(),
            Self::Slurm => slurm::oci_conf(),
        })
    }

    /// The changes, and what the user should know.
    fn plan(self, setup: &Setup) -> Result<(Vec<Change>, Vec<String>)> {
        match self {
            Self::Docker => docker::plan(setup),
            Self::Podman => podman::plan(setup),
            Self::Containerd | Self::K3s => containerd::plan(setup),
            Self::Crio => crio::plan(setup),
            Self::Enroot => enroot::plan(setup),
            Self::Slurm => slurm::plan(setup),
        }
    }

    /// Why one of the options that were given means nothing to it, if so.
    fn lacks_option(self, name: &str, default: bool) -> Option<&'static str> {
        match self {
            Self::Enroot | Self::Slurm if name != "gpushim" => {
                Some("--name means nothing to enroot or Slurm")
            }
            Self::K3s if default => Some("k3s takes only the runtimes that it knows as --default"),
            _ => None,
        }
    }

    fn reload(self) -> Option<&'static str> {
        match self {
            // A reload adds runtimes, and leaves a default that has been removed in place.
            Self::Docker if is_root() => Some("systemctl restart docker"),
            Self::Docker => Some("systemctl --user restart docker"),
            Self::Containerd => Some("systemctl restart containerd"),
            Self::K3s => Some("systemctl restart k3s (or k3s-agent)"),
            Self::Crio => Some("systemctl restart crio"),
            Self::Slurm => Some("systemctl restart slurmd"),
            Self::Podman | Self::Enroot => None,
        }
    }
}

pub fn install(args: &Args) -> Result<()> {
    let Args { common, default, name } = args;
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    ensure!(
        !name.is_empty() && name.chars().all(is_plain),
        "--name {name:?}: use letters, digits, - and _"
    );
    let program = gpushim::subprocess::own_path()?.with_file_name("gpushim");
    ensure!(program.exists(), "{} is missing; keep it beside gpushimctl", program.display());
    let program = program.to_str().context("gpushim's path is not UTF-8")?;
    let engines = common.engine.map_or_else(Engine::found, |engine| vec![engine]);
    ensure!(!engines.is_empty(), "found no engine to install for; name one");

    // Every engine is planned first, so that one broken file leaves all of them as they were.
    let mut planned = Vec::new();
    for engine in engines {
        let config =
            std::path::absolute(common.config.clone().map_or_else(|| engine.usual_config(), Ok)?)?;
        let mut files = Files::default();
        let earlier = Receipt::find(engine, &config)?;
        earlier.iter().try_for_each(|earlier| earlier.undo(&mut files))?;
        let is_unfit = engine.lacks_option(name, *default);
        if let Some(why) = is_unfit.filter(|_| common.engine.is_some()) {
            bail!("{why}; leave that out");
        }
        let default = *default && is_unfit.is_none();
        let setup = Setup { config: &config, program, name, default, files: &files };
        let (changes, mut notes) = engine
            .plan(&setup)
            .with_context(|| format!("{} is left as it is", config.display()))?;
        let (receipt, files) = Receipt::new(engine, &setup, changes, earlier.as_ref())?;
        notes.extend(is_unfit.map(|why| format!("Left out here: {why}.")));
        let replaced = earlier.as_ref().filter(|earlier| earlier.options != receipt.options);
        notes.extend(
            replaced.map(|earlier| format!("This replaces the install with {}.", earlier.options)),
        );
        planned.push((receipt, earlier, files, notes));
    }
    let mut outcomes = Vec::new();
    for (receipt, earlier, files, notes) in planned {
        outcomes.push(outcome(receipt.engine, &files, notes)?);
        if !common.dry_run {
            receipt.save()?;
            // The files may still hold the earlier install, which only its own receipt can undo.
            files.write().inspect_err(|_| drop(earlier.as_ref().map(Receipt::save)))?;
        }
    }
    report(&outcomes, common)
}

pub fn uninstall(args: &Common) -> Result<()> {
    let config = args.config.as_deref().map(std::path::absolute).transpose()?;
    let mut outcomes = Vec::new();
    let mut first_error = None;
    for receipt in Receipt::all()? {
        let receipt = match receipt {
            Ok(receipt) => receipt,
            Err(error) => {
                first_error.get_or_insert(error);
                continue;
            }
        };
        if args.engine.is_some_and(|engine| engine != receipt.engine)
            || config.as_ref().is_some_and(|config| *config != receipt.config)
        {
            continue;
        }
        // One engine's broken file must not leave the next pointing at a program that is gone.
        let mut undo = || {
            let mut files = Files::default();
            receipt.undo(&mut files)?;
            outcomes.push(outcome(receipt.engine, &files, Vec::new())?);
            if args.dry_run { Ok(()) } else { files.write().and_then(|()| receipt.remove()) }
        };
        first_error = first_error.or(undo().err());
    }
    if outcomes.is_empty() && first_error.is_none() && !args.json {
        return output::line(
            "Nothing to undo: gpushimctl has installed no such thing for this user.",
        );
    }
    report(&outcomes, args).and(first_error.map_or(Ok(()), Err))
}

fn outcome(engine: Engine, files: &Files, mut next: Vec<String>) -> Result<Outcome> {
    let (changed, diffs): (Vec<_>, Vec<_>) = files.diffs()?.into_iter().unzip();
    next.extend(
        engine
            .reload()
            .filter(|_| !changed.is_empty())
            .map(|command| format!("Now run: {command}")),
    );
    Ok(Outcome { engine, changed, diff: diffs.concat(), next })
}

fn report(outcomes: &[Outcome], args: &Common) -> Result<()> {
    if args.json {
        return output::json(&outcomes);
    }
    for Outcome { engine, changed, diff, next } in outcomes {
        if changed.is_empty() {
            output::line(&format!("{}: nothing to change", engine.name()))?;
        } else if args.dry_run {
            output::text(diff)?;
            continue;
        }
        changed.iter().try_for_each(|path| {
            output::line(&format!("{}: changed {}", engine.name(), path.display()))
        })?;
        next.iter().try_for_each(|note| output::line(&format!("  {note}")))?;
    }
    Ok(())
}

impl Setup<'_> {
    /// The change that gives the engine a runtime with the settings in `entry`, beside `others`.
    fn register(
        &self,
        format: Format,
        keys: [Key; 2],
        program: &[&str],
        entry: &Value,
        others: Vec<Setting>,
    ) -> Change {
        let [runtimes, default] = keys;
        let program = program.iter().map(ToString::to_string).collect();
        let registration = Registration {
            format,
            runtimes,
            name: self.name.into(),
            program,
            default: default.clone(),
        };
        let as_default = self.default.then(|| (default, self.name.into()));
        let settings = others
            .into_iter()
            .chain(registration.entry().flatten(entry))
            .chain(as_default)
            .collect();
        Change::Settings(self.config.into(), registration, settings)
    }
    /// The configuration file's text, which is empty where there is none.
    fn text(&self) -> Result<String> {
        Ok(self
            .files
            .read(&change::resolve(self.config))?
            .map(State::into_text)
            .unwrap_or_default())
    }
}

fn user_dir(variable: &str, below_home: &str) -> Result<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    named.or_else(|| Some(env::home_dir()?.join(below_home))).context("HOME is not set")
}

/// `program`, for a line that a shell will read.
fn shell_word(program: &str) -> Result<&str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-_.+".contains(c);
    ensure!(
        program.chars().all(is_plain),
        "{program:?} would need quoting; install gpushim under a plain path"
    );
    Ok(program)
}
