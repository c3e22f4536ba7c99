//! What is timed. Each runtime is called as Docker calls it, on the bundle that Docker writes.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpushim_integration::bundle::Bundle;
use gpushim_integration::shell::{SCRATCH, on_path, run, wait_until, write};
use serde_json::json;

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    /// Given the same bundle, it starts a container with no GPU.
    Runc,
    Gpushim,
    Peer,
}

pub struct Case {
    pub name: &'static str,
    pub peer_can: bool,
    pub time: fn(&Rig, Contender) -> Result<Duration>,
}

pub const ALL_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=all";

pub const CASES: [Case; 7] = [
    Case {
        name: "pass-through call (`state`)",
        peer_can: true,
        time: |rig, who| rig.call(who, &["state", &rig.running[who as usize].id]),
    },
    Case { name: "`exec` in an 8-GPU container", peer_can: true, time: Rig::exec },
    Case {
        name: "`create` + `start`, no request",
        peer_can: true,
        time: |rig, who| rig.start(who, |_| Ok(())),
    },
    Case {
        name: "`create` + `start`, 1 GPU",
        peer_can: true,
        time: |rig, who| rig.start(who, |bundle| bundle.env("NVIDIA_VISIBLE_DEVICES=3").map(drop)),
    },
    Case {
        name: "`create` + `start`, 8 GPUs",
        peer_can: true,
        time: |rig, who| rig.start(who, |bundle| bundle.env(ALL_GPUS).map(drop)),
    },
    Case {
        name: "`create` + `start`, 2 GPUs, 6 peers, InfiniBand",
        peer_can: false,
        time: |rig, who| {
            rig.start(who, |bundle| bundle.ask("gpus=0,1 peers=nvlink rdma=nearest").map(drop))
        },
    },
    Case {
        name: "`create` + `start`, 8 GPUs, RoCE and its interface",
        peer_can: false,
        time: |rig, who| rig.start(who, |bundle| bundle.ask("gpus=all rdma=mlx5_6").map(drop)),
    },
];

pub struct Rig {
    pub image: PathBuf,
    /// By contender, as are the containers that stay up.
    programs: Vec<PathBuf>,
    running: Vec<Bundle>,
}

impl Rig {
    pub fn new(image: PathBuf) -> Result<Self> {
        let names = ["runc", "gpushim", "nvidia-container-runtime"];
        let programs: Vec<_> = names.into_iter().map_while(on_path).collect();
        ensure!(!programs.is_empty(), "runc is not installed");
        let mut rig = Self { image, programs, running: Vec::new() };
        for who in [Contender::Runc, Contender::Gpushim, Contender::Peer]
            .into_iter()
            .take(rig.programs.len())
        {
            let bundle = Bundle::new(&rig.image)?;
            bundle
                .env(ALL_GPUS)?
                .edit(|config| config["process"]["args"] = json!(["sleep", "86400"]))?;
            rig.create_and_start(who, &bundle)?;
            // A runtime that gave nothing would look very fast.
            if who != Contender::Runc {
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

    fn call(&self, who: Contender, args: &[&str]) -> Result<Duration> {
        let log = format!("{SCRATCH}/runtime.log");
        write(&log, "")?;
        let mut command = Command::new(&self.programs[who as usize]);
        command.args(["--log", &log, "--log-format", "json"]).args(args);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let began = Instant::now();
        let status = command.status()?;
        let time = began.elapsed();
        ensure!(status.success(), "{command:?}: {}", fs::read_to_string(log)?);
        Ok(time)
    }

    fn create_and_start(&self, who: Contender, bundle: &Bundle) -> Result<Duration> {
        let created =
            self.call(who, &["create", "--bundle", &bundle.dir.to_string_lossy(), &bundle.id])?;
        Ok(created + self.call(who, &["start", &bundle.id])?)
    }

    /// Every container is new, with a fresh writable layer: nothing is left from an earlier one.
    fn start(&self, who: Contender, ask: impl Fn(&Bundle) -> Result<()>) -> Result<Duration> {
        let bundle = Bundle::new(&self.image)?;
        ask(bundle.edit(|config| config["process"]["args"] = json!(["true"]))?)?;
        let time = self.create_and_start(who, &bundle)?;
        wait_until("the container is deleted", || self.call(who, &["delete", &bundle.id]).is_ok())?;
        bundle.remove()?;
        Ok(time)
    }

    fn exec(&self, who: Contender) -> Result<Duration> {
        let file = format!("{SCRATCH}/process.json");
        let process =
            json!({ "args": ["true"], "cwd": "/", "env": ["PATH=/usr/bin:/bin", ALL_GPUS] });
        write(&file, process.to_string())?;
        self.call(who, &["exec", "--process", &file, &self.running[who as usize].id])
    }
}
