//! Real Grid Engine and HTCondor on a simulated host.

use anyhow::Result;

use crate::host;
use crate::shell::{Outcome, background, command, run, wait_until, write};

/// Gives the host a name that resolves to its own address, as every scheduler needs.
pub fn name_host() -> Result<()> {
    run("hostname node")?;
    write("/etc/hosts", "127.0.0.1 localhost\n198.51.100.37 node\n")
}

/// Every job gets the GPUs in the list `gpus`.
pub fn start_grid_engine(gpus: &str) -> Result<()> {
    host::add_packages("gridengine")?;
    command("cp -dR").arg(host::tool("gridengine")?.join("var")).arg("/").succeed()?;
    start(include_str!("../scripts/clusters/gridengine.sh"), gpus)
}

/// The pool hands out the GPUs in the list `gpus`.
pub fn start_htcondor(gpus: &str) -> Result<()> {
    host::add_packages("condor")?;
    start(include_str!("../scripts/clusters/htcondor.sh"), gpus)?;
    wait_until("HTCondor takes jobs", || run("condor_q").is_ok())
}

fn start(script: &str, gpus: &str) -> Result<()> {
    name_host()?;
    // The output goes to a file, because the daemons would keep a pipe open.
    let (mut shell, log) = background(command("sh -c").args([script, "sh", gpus]))?;
    anyhow::ensure!(shell.wait()?.success(), "{}", std::fs::read_to_string(log)?);
    Ok(())
}
