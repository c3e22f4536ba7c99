//! Times a whole run of an 8-GPU container, started through each engine's command line.

use anyhow::Result;
use gpushim_integration::containerd::{self, ctr};
use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::enroot::Enroot;
use gpushim_integration::podman::{self, podman};
use gpushim_integration::shell::{on_path, run as shell, write};
use serde_json::Value;

use crate::measure::{Table, Who, time};
use crate::rig::{ALL_GPUS, Rig};
use crate::runtime::WITHOUT_PEER;

pub fn run(rig: &Rig, table: &Table) -> Result<()> {
    let program = |who: Who| rig.programs[who as usize].display();
    containerd::configure()?;
    containerd::start()?;
    containerd::import(&rig.image, containerd::IMAGE)?;
    let image = containerd::full_name(containerd::IMAGE)?;
    table.row("`ctr run`, 8 GPUs", 40, &rig.everyone, |who| {
        time(&mut ctr(&format!(
            "run --rm --runc-binary {} --env {ALL_GPUS} {image} job true",
            program(who)
        )))
    })?;

    docker::configure()?;
    let mut settings: Value = serde_json::from_slice(&std::fs::read(docker::CONFIG)?)?;
    for who in &rig.everyone {
        settings["runtimes"][format!("runtime{}", *who as u8)]["path"] =
            program(*who).to_string().into();
    }
    write(docker::CONFIG, settings.to_string())?;
    docker::start_as_configured(&rig.image)?;
    let options = format!("--rm --network none --env {ALL_GPUS} {IMAGE} true");
    table.row("`docker run`, 8 GPUs", 30, &rig.everyone, |who| {
        time(&mut docker(&format!("run --runtime runtime{} {options}", who as u8)))
    })?;

    podman::install(&rig.image, None)?;
    table.row("`podman run`, 8 GPUs", 20, &rig.everyone, |who| {
        time(&mut podman(None, &format!("--runtime {} run {options}", program(who))))
    })?;

    let Some(enroot) = on_path("enroot").and(Enroot::each(&rig.image)?.pop()) else {
        return Ok(());
    };
    shell("gpushimctl install enroot --config /etc/enroot")?;
    table.row("`enroot start`, 8 GPUs", 30, WITHOUT_PEER, |who| {
        shell(&format!(
            "chmod {}x /etc/enroot/hooks.d/98-gpushim.sh",
            if who == Who::Bare { '-' } else { '+' }
        ))?;
        time(&mut enroot.start(None, "env GPUSHIM_GPUS=all ENROOT_RESTRICT_DEV=y", "true")?)
    })
}
