//! Calls each runtime as Docker calls it, on the bundle that Docker writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use gpushim_integration::bundle::Bundle;
use gpushim_integration::image::compile;
use gpushim_integration::shell::{Outcome, SCRATCH, on_path, run, wait_until, write};
use gpushim_integration::{host, toolkit};
use serde_json::json;

use crate::measure::{Who, time};

pub const ALL_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=all";
/// A low-level runtime that does nothing, so that a shim's own work is all that is timed.
pub const IDLE: &str = "/usr/local/bin/idle";

pub struct Rig {
    pub image: PathBuf,
    pub everyone: Vec<Who>,
    /// Each contender's program, indexed by `Who`.
    pub programs: Vec<PathBuf>,
    /// A running container for each contender, indexed by `Who`.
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

    /// Makes a bundle with a fresh writable layer, so that nothing is left from an earlier start.
    pub fn bundle(&self) -> Result<Bundle> {
        let bundle = Bundle::new(&self.image)?;
        bundle.edit(|config| config["process"]["args"] = json!(["true"]))?;
        Ok(bundle)
    }

    /// Returns a command that calls `who` in front of the low-level runtime `behind`.
    pub fn command(&self, who: Who, behind: &str, args: &[&str]) -> Result<Command> {
        let (log, settings) = (
            format!("{SCRATCH}/runtime.log"),
            format!("{SCRATCH}/{}.toml", behind.replace('/', "-")),
        );
        fs::write(&log, "")?;
        if !Path::new(&settings).exists() {
            write(&settings, format!("runtimes = [{behind:?}]\n{}", host::config()))?;
            write(format!("{settings}.peer"), toolkit::settings(behind))?;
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

    /// Times `create` and `start` for a container that `ask` prepares.
    pub fn start(
        &self,
        who: Who,
        behind: &str,
        ask: impl Fn(&Bundle) -> Result<&Bundle>,
    ) -> Result<f64> {
        let bundle = self.bundle()?;
        ask(&bundle)?;
        sleep_for_part_of_a_tick();
        let taken = self.create_and_start(who, behind, &bundle)?;
        self.remove(who, behind, bundle).map(|()| taken)
    }

    /// Times `create`, `start` and `delete` for a container with every GPU.
    pub fn life(&self, who: Who) -> Result<f64> {
        let bundle = self.bundle()?;
        bundle.env(ALL_GPUS)?;
        sleep_for_part_of_a_tick();
        let start = self.create_and_start(who, "runc", &bundle)?;
        let state = format!("runc state {}", bundle.id);
        wait_until("the container has ended", || {
            run(&state).is_ok_and(|state| state.contains("stopped"))
        })?;
        let stop = time(&mut self.command(who, "runc", &["delete", &bundle.id])?)?;
        bundle.remove().map(|()| start + stop)
    }

    fn remove(&self, who: Who, behind: &str, bundle: Bundle) -> Result<()> {
        let mut delete = self.command(who, behind, &["delete", &bundle.id])?;
        wait_until("the container is deleted", || delete.succeed().is_ok())?;
        bundle.remove()
    }

    /// Returns a function that resets one bundle and gives its `create`, with `IDLE` as the runtime.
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

/// Joining a cgroup waits for the kernel's next tick, and the previous round has just ended on one.
/// If every round began at that point, a small delay would measure as zero or as a whole tick.
pub fn sleep_for_part_of_a_tick() {
    std::thread::sleep(std::time::Duration::from_micros(fastrand::u64(..4000)));
}

/// Returns the peak resident memory of `command` in MB, if GNU time is installed.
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
