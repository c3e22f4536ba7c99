//! `exec --process`: giving the new process what the container's first process got.

use std::path::Path;

use anyhow::{Context, Result};
use gpushim_cdi::bundle::Document;
use gpushim_core::apply;
use gpushim_core::wire::state::ProcessSettings;
use gpushim_host::bundle::MAX_CONFIG_BYTES;
use gpushim_host::log::PassOver;
use gpushim_host::state::ContainerStore;
use gpushim_host::system::files;
use gpushim_host::system::replace::{Access, replace};

use crate::command_line::CommandLine;

pub fn edit_process(id: &str, process: &Path, line: &CommandLine) -> Result<()> {
    // Editing a container needs a state directory. If this caller has none, gpushim has edited none
    // of its containers.
    let Some(store) = ContainerStore::under(line.root).pass_over("the state directory") else {
        return Ok(());
    };
    let Some(state) = store.read(id)? else { return Ok(()) };
    rewrite(process, &state.process).with_context(|| format!("exec: {}", process.display()))
}

fn rewrite(process: &Path, settings: &ProcessSettings) -> Result<()> {
    let bytes = files::read(process, MAX_CONFIG_BYTES)?;
    let mut document = Document::parse(str::from_utf8(&bytes)?)?;
    let before = serde_json::to_vec(&document)?;
    apply::process::apply(settings, &mut document)?;
    let after = serde_json::to_vec(&document)?;
    if after != before {
        // The path may be a symbolic link, which must lead to the new content afterwards.
        let file = process.canonicalize()?;
        replace(&file, &after, Access::same_as(&file)?)?;
    }
    Ok(())
}
