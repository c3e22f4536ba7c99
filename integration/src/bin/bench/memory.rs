//! Peak resident memory, by GNU time.

use std::fs;

use anyhow::{Context, Result};
use gpushim_integration::bundle::Bundle;
use gpushim_integration::shell::{Outcome, SCRATCH, on_path, write};
use serde_json::json;

use crate::cases::Rig;

pub fn report(rig: &Rig) -> Result<()> {
    let Some(time) = on_path("time") else {
        println!("\nInstall GNU time to see the peak memory.");
        return Ok(());
    };
    let (figure, config) = (format!("{SCRATCH}/peak"), format!("{SCRATCH}/no-runtime.toml"));
    let peak_mb = || anyhow::Ok(fs::read_to_string(&figure)?.trim().parse::<f64>()? * 1024.0 / 1e6);
    let measure = format!("{} -f %M -o {figure}", time.display());

    // The peak is kept across exec, so `true` takes runc's place.
    write(&config, "runtimes = [\"true\"]")?;
    let bundle = Bundle::new(&rig.image)?;
    bundle
        .ask("gpus=all rdma=nearest")?
        .edit(|config| config["process"]["args"] = json!(["true"]))?;
    bundle.command(&format!("{measure} gpushim create")).env("GPUSHIM_CONFIG", config).succeed()?;
    let create = peak_mb()?;

    let hook = &bundle.config()?["hooks"]["createContainer"][0];
    let mut args: Vec<_> = measure.split(' ').map(|word| json!(word)).collect();
    args.push(hook["path"].clone());
    args.extend_from_slice(&hook["args"].as_array().context("no driver hook")?[1..]);
    bundle.edit(|config| {
        config["hooks"]["createContainer"][0] = json!({ "path": time, "args": args })
    })?;
    bundle.command("runc run").succeed()?;
    println!(
        "\nPeak memory with 8 GPUs and RDMA: `create` {create:.1} MB, driver hook {:.1} MB.",
        peak_mb()?
    );
    Ok(())
}
