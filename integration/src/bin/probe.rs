//! Prints what a container got: as one line of JSON, or with `--text` for people.

use anyhow::Result;
use gpushim_integration::report::{Report, nvml_gpus};

fn main() -> Result<()> {
    let report = Report::gather()?;
    if std::env::args().nth(1).as_deref() != Some("--text") {
        println!("{}", serde_json::to_string(&report)?);
        return Ok(());
    }
    let row = |title: &str, value: &str| println!("  {title:<11}{value}");
    let (version, gpus) = nvml_gpus()?;
    row("driver", &version);
    for (model, uuid) in gpus {
        let own = report.cuda.iter().flatten().any(|other| *other == uuid);
        row(if own { "own GPU" } else { "peer" }, &format!("{model} {uuid}"));
    }
    row(
        "CUDA",
        &format!(
            "CUDA_VISIBLE_DEVICES={}",
            report.var("CUDA_VISIBLE_DEVICES").unwrap_or("(unset)")
        ),
    );
    row("RDMA", &report.rdma_nodes().join(" "));
    for (name, address) in &report.interfaces {
        row("interface", &format!("{name} {address}"));
    }
    Ok(())
}
