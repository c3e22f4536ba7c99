//! `exec --process`: give the new process what the container's first one got.

use std::path::Path;

use anyhow::{Context, Result};
use gpushim_cdi::bundle::{Document, Env, MAX_CONFIG_BYTES};
use gpushim_cdi::files::{self, Access};

use super::line::CommandLine;
use crate::apply::limit_memlock;
use crate::plan::visibility::DEVICE_ORDER;
use crate::record::{Record, Records, Variable};

#[inline(never)]
pub fn prepare(id: &str, process: &Path, line: &CommandLine) -> Result<()> {
    // A caller who can keep no records has had no container edited.
    let Ok(records) = Records::under(line.root) else { return Ok(()) };
    let Some(record) = records.read(id)? else { return Ok(()) };
    let rewrite = || {
        let bytes = files::read(process, MAX_CONFIG_BYTES)?;
        let mut document = Document::parse(str::from_utf8(&bytes)?)?;
        let before = document.to_text();
        extend(&mut document, &record)?;
        let after = document.to_text();
        if after != before {
            // The runtime is to read the same path, which may be a link to the file.
            let file = process.canonicalize()?;
            files::replace(&file, after.as_bytes(), Access::same_as(&file)?)?;
        }
        anyhow::Ok(())
    };
    rewrite().with_context(|| format!("exec: {}", process.display()))
}

fn extend(process: &mut Document, record: &Record) -> Result<()> {
    let mut env: Env = process.get(&["env"])?;
    let mut entries = Vec::new();
    for Variable { name, before, after } in &record.env {
        // Any other value was given for this exec alone.
        let own = env.get(name).filter(|value| Some(*value) != before.as_deref() && value != after);
        let value = match (own, &record.visibility) {
            (Some(own), Some(view)) if name == view.vendor.visible_devices() => {
                view.translate(own)?
            }
            (Some(_), Some(_)) if name == DEVICE_ORDER => after.clone(),
            (Some(_), _) => continue,
            (None, _) => after.clone(),
        };
        entries.push(format!("{name}={value}"));
    }
    if !entries.is_empty() {
        env.set_all(&entries);
        process.set(&["env"], &env)?;
    }
    if let Some(bytes) = record.memlock {
        limit_memlock(process, &["rlimits"], bytes)?;
    }
    process.add_groups(&["user", "additionalGids"], &record.groups)
}
