//! The text form of `inspect`'s report.

use anstyle::AnsiColor;
use anyhow::Result;
use gpushim_config::words;

use super::nvlink::Condition;
use super::summary::Summary;
use crate::output;

pub fn report(containers: &[Summary], conditions: &[Condition]) -> Result<()> {
    for container in containers {
        output::line(&format!("{} (pid {})", container.name, container.pid))?;
        output::grid(&rows(container))?;
    }
    if !conditions.is_empty() {
        output::line("What NCCL needs to use NVLink between them")?;
    }
    for Condition { name, fix, .. } in conditions {
        match fix {
            None => output::highlighted(&format!("  yes  {name}"), "yes", AnsiColor::Green)?,
            Some(fix) => {
                output::highlighted(&format!("  no   {name}: {fix}"), "no", AnsiColor::Red)?;
            }
        }
    }
    Ok(())
}

fn rows(container: &Summary) -> Vec<Vec<String>> {
    let row = |title: &str, value: String| {
        vec![title.into(), if value.is_empty() { "none".into() } else { value }]
    };
    let shm = container.shm_bytes.map(|bytes| format!("{} MiB", bytes >> 20));
    let variables = container.env.iter().map(|(name, value)| format!("{name}={value}"));
    let mut rows = vec![
        row("GPUs", output::ranges(&container.gpus)),
        row("peers", output::ranges(&container.peers)),
        row("RDMA", container.rdma.join(" ")),
        row("interfaces", container.interfaces.join(" ")),
        row("memlock", container.memlock.clone()),
        row("/dev/shm", shm.unwrap_or_default()),
        row("variables", words::join(variables, " ")),
    ];
    for decision in &container.decisions {
        let title = if decision.warning { "warning" } else { "why" };
        rows.push(row(title, decision.to_string()));
    }
    rows
}
