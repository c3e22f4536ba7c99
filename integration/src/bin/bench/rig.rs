//! Calling each runtime as Docker calls it, on the bundle that Docker writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use gpushim_integration::bundle::Bundle;
use gpushim_integration::host;
use gpushim_integration::image::compile;
use gpushim_integration::shell::{Outcome, SCRATCH, on_path, run, wait_until, write};
use serde_json::json;

use crate::measure::{Who, time};
use crate::peer;

pub const ALL_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=all";
/// A low-level runtime that does nothing, so that a shim's own work is all that is timed.
pub const IDLE: &str = "/usr/local/bin/idle";

pub struct Rig {
    pub image: PathBuf,
    pub everyone: Vec<Who>,
    /// By contender, as are the containers that stay up.
    pub programs: Vec<PathBuf>,
    pub running: Vec<Bundle>,
}

impl Rig {
    pub fn new(image: PathBuf) -> Result<Self> {
        let programs: Vec<_> = ["runc", "gpushim", "nvidia-container-runtime"]
            .into_iter()
            .map_while(on_path)
            .collect();
        ensure!(!programs.is_empty(), "runc is not installed");
        compile("cc -static", "int main(void) {}", Path::new(IDLE))?;
        let everyone = [Who::Bare, Who::Gpushim, Who::Peer][..programs.len()].to_vec();
        let mut rig = Self { image, everyone, programs, running: Vec::new() };
        for who in rig.everyone.clone() {
            let bundle = rig.bundle()?;
            bundle
                .env(ALL_GPUS)?
                .edit(|config| config["process"]["args"] = json!(["sleep", "86400"]))?;
            rig.create_and_start(who, "runc", &bundle)?;
            // A runtime that gave nothing would look very fast.
            if who != Who::Bare {
                let listed = run(&format!("runc exec {} nvidia-smi", bundle.id))?;
                ensure!(
                    listed.matches("UUID").count() == 8,
                    "the container has not got 8 GPUs: {listed}"
                );
            }
            rig.running.push(bundle);
        }
        Ok(rig)
    }

    /// Every container is new, with a fresh writable layer: nothing is left from an earlier one.
    pub fn bundle(&self) -> Result<Bundle> {
        let bundle = Bundle::new(&self.image)?;
        bundle.edit(|config| config["process"]["args"] = json!(["true"]))?;
        Ok(bundle)
    }

    /// `who`, in front of the low-level runtime `behind`.
    pub fn command(&self, who: Who, behind: &str, args: &[&str]) -> Result<Command> {
        let (log, settings) = (
            format!("{SCRATCH}/runtime.log"),
            format!("{SCRATCH}/{}.toml", behind.replace('/', "-")),
        );
        fs::write(&log, "")?;
        if !Path::new(&settings).exists() {
            write(&settings, format!("runtimes = [{behind:?}]\n{}", host::config()))?;
            write(format!("{settings}.peer"), peer::settings(behind))?;
        }
        let bare = on_path(behind).unwrap_or(behind.into());
        let mut command =
            Command::new(if who == Who::Bare { &bare } else { &self.programs[who as usize] });
        command
            .env("GPUSHIM_CONFIG", &settings)
            .env("NVIDIA_CTK_CONFIG_FILE_PATH", format!("{settings}.peer"));
        command
            .args(["--log", &log, "--log-format", "json"])
            .args(args)
            .stdin(std::process::Stdio::null());
        Ok(command)
    }

    pub fn create(&self, who: Who, behind: &str, bundle: &Bundle) -> Result<Command> {
        self.command(
            who,
            behind,
            &["create", "--bundle", &bundle.dir.to_string_lossy(), &bundle.id],
        )
    }

    fn create_and_start(&self, who: Who, behind: &str, bundle: &Bundle) -> Result<f64> {
        Ok(time(&mut self.create(who, behind, bundle)?)?
            + time(&mut self.command(who, behind, &["start", &bundle.id])?)?)
    }

    /// The time of `create` and `start`, for a container that `ask` prepares.
    pub fn start(
        &self,
        who: Who,
        behind: &str,
        ask: impl Fn(&Bundle) -> Result<&Bundle>,
    ) -> Result<f64> {
        let bundle = self.bundle()?;
        ask(&bundle)?;
        leave_the_tick();
        let taken = self.create_and_start(who, behind, &bundle)?;
        self.remove(who, behind, bundle).map(|()| taken)
    }

    /// As `start` for 8 GPUs, on a bundle that gpushim edited beforehand. `shim` stands in front of
    /// runc, and the driver hook does nothing.
    pub fn start_without_our_work(&self, shim: &str) -> Result<f64> {
        let bundle = self.bundle()?;
        self.create(Who::Gpushim, IDLE, bundle.env(ALL_GPUS)?)?.succeed()?;
        bundle.edit(|config| config["hooks"]["createContainer"][0]["path"] = IDLE.into())?;
        let create = self.create(Who::Bare, "runc", &bundle)?;
        let start = self.command(Who::Bare, "runc", &["start", &bundle.id])?;
        leave_the_tick();
        let taken =
            time(&mut with_program(shim, &create))? + time(&mut with_program(shim, &start))?;
        self.remove(Who::Bare, "runc", bundle).map(|()| taken)
    }

    fn remove(&self, who: Who, behind: &str, bundle: Bundle) -> Result<()> {
        let mut delete = self.command(who, behind, &["delete", &bundle.id])?;
        wait_until("the container is deleted", || delete.succeed().is_ok())?;
        bundle.remove()
    }

    /// Returns a function that gives the `create` of one bundle, as new each time, with `IDLE` behind it.
    pub fn idle_create(
        &self,
        ask: impl Fn(&Bundle) -> Result<&Bundle>,
    ) -> Result<impl Fn(Who) -> Result<Command>> {
        let bundle = self.bundle()?;
        let original = fs::read(ask(&bundle)?.config_path())?;
        nix::mount::umount(&bundle.root())?;
        Ok(move |who| {
            write(bundle.config_path(), &original)?;
            let _ = fs::remove_file(bundle.dir.join("gpushim-history-1.json"));
            let _ = fs::remove_dir_all("/run/gpushim/containers");
            fs::create_dir_all("/run/gpushim/containers")?;
            self.create(who, IDLE, &bundle)
        })
    }
}

/// Joining a cgroup waits for the kernel's ticks, and the round before has just ended on one. Begun
/// at the same point of a tick each time, a small delay would count as none, or as a whole tick.
pub fn leave_the_tick() {
    std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..4000)));
}

/// `command`, with another program.
pub fn with_program(program: &str, command: &Command) -> Command {
    let mut other = Command::new(program);
    other.args(command.get_args()).stdin(std::process::Stdio::null());
    other.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    other
}

/// The peak resident memory of `command` in MB, by GNU time where that is installed.
pub fn peak(command: &Command) -> Result<Option<f64>> {
    let Some(time) = on_path("time") else { return Ok(None) };
    let mut timed = Command::new(time);
    timed.args(["-f", "%M", "-o", PEAK_FILE]).arg(command.get_program()).args(command.get_args());
    timed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))).succeed()?;
    read_peak().map(Some)
}

pub const PEAK_FILE: &str = "/run/peak";

pub fn read_peak() -> Result<f64> {
    Ok(fs::read_to_string(PEAK_FILE)?.trim().parse::<f64>()? * 1024.0 / 1e6)
}
