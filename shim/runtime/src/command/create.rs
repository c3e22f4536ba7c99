//! `create` and `run`, which edit the bundle, and `restore`, which cannot.

use std::cell::LazyCell;
use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Error, Result, ensure};
use gpushim_cdi::NodeType;
use gpushim_cdi::bundle::Bundle;
use gpushim_config::{Config, Defaults};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::line::{CommandLine, Target};
use super::runtime::Runtime;
use crate::apply::apply;
use crate::container::{self, Container};
use crate::plan::{Decision, Plan};
use crate::record::{Record, Records};
use crate::request::{Request, may_ask};
use crate::{resolve, subprocess};

#[inline(never)]
pub fn prepare(
    target: &Target,
    line: &CommandLine,
    runtime: &Runtime,
    config: &Config,
    config_error: Option<Error>,
) -> Result<Vec<Decision>> {
    let records = Records::under(line.root);
    let earlier = records.as_ref().ok().filter(|records| records.has(target.id));
    // The runtime will refuse an ID that is in use, and that container's record must stay as it is.
    // The bundle is edited all the same, as the container may be deleted meanwhile.
    let is_in_use = LazyCell::new(|| runtime.state(target.id, line.root).is_some());
    let keeps_record = earlier.is_some() && *is_in_use;
    if let Some(records) = earlier.filter(|_| !keeps_record) {
        records.remove(target.id);
    }

    let has_defaults = config.defaults != Defaults::default() || config_error.is_some();
    let Some((container, bundle)) = open_unless_silent(target, has_defaults)? else {
        return Ok(Vec::new());
    };
    let mut decisions = Vec::new();
    if let Some(error) = config_error {
        if Request::read(&container, config)?.is_some() {
            return Err(error);
        }
        if container.own_gpu_vendor().is_some() {
            decisions.push(Decision::warning("no [defaults] were applied", format!("{error:#}")));
        }
    }
    let plan = resolve(&container, config)?.unwrap_or_default();
    if plan.changes_nothing() {
        bundle.restore().with_context(|| cannot_write(&bundle))?;
    } else {
        runtime.check(&plan)?;
        let record =
            Record::new(target.id, (&runtime.0, line.root), &plan, &container, bundle.path())?;
        let is_new = !(keeps_record || runtime.may_know(target.id, line.root) && *is_in_use);
        edit(is_new.then_some(&record), &plan, &container, &bundle, &records?)?;
        if line.systemd_cgroup {
            link_for_systemd(&plan);
        }
    }
    decisions.extend(plan.decisions);
    Ok(decisions)
}

/// A restore runs no hook that could bring the driver, and CRIU knows nothing of our mounts.
#[inline(never)]
pub fn check_restore(target: &Target, config: &Config) -> Result<()> {
    let Some((container, _)) = open_unless_silent(target, config.defaults != Defaults::default())?
    else {
        return Ok(());
    };
    ensure!(
        resolve(&container, config)?.is_none_or(|plan| plan.changes_nothing()),
        "a container with devices from gpushim cannot be restored from a checkpoint; start it anew"
    );
    Ok(())
}

/// `None` for a bundle that asks for nothing. What else is wrong with it is the runtime's to judge.
fn open_unless_silent(target: &Target, has_defaults: bool) -> Result<Option<(Container, Bundle)>> {
    let bytes = container::read(&target.file)?;
    let is_silent = !may_ask(&bytes) && is_json_object(&bytes);
    if is_silent && !has_defaults {
        return Ok(None);
    }
    match Container::parse(target.bundle, &target.file, bytes) {
        Err(_) if is_silent => Ok(None),
        opened => opened.map(Some),
    }
}

/// As Go reads it: the first value counts, and strings need not be UTF-8.
fn is_json_object(bytes: &[u8]) -> bool {
    bytes.trim_ascii_start().starts_with(b"{")
        && IgnoredAny::deserialize(&mut serde_json::Deserializer::from_slice(bytes)).is_ok()
}

fn edit(
    record: Option<&Record>,
    plan: &Plan,
    container: &Container,
    bundle: &Bundle,
    records: &Records,
) -> Result<()> {
    let edited = || {
        let mut document = bundle.document()?;
        apply(plan, container, records, &subprocess::own_path()?, bundle.path(), &mut document)?;
        anyhow::Ok(document)
    };
    let document = edited().with_context(|| format!("cannot edit {}", bundle.path().display()))?;
    record.iter().try_for_each(|record| records.write(&record.id, record))?;
    bundle
        .save(document)
        .with_context(|| cannot_write(bundle))
        .inspect_err(|_| record.iter().for_each(|record| records.remove(&record.id)))
}

fn cannot_write(bundle: &Bundle) -> String {
    format!("cannot write {} (the bundle's folder must be writable)", bundle.path().display())
}

/// runc tells systemd of a device by its `/dev/char` link, and NVIDIA's nodes get none from udev.
/// Without one, the container loses the device at the next `systemctl daemon-reload`.
#[inline(never)]
fn link_for_systemd(plan: &Plan) {
    let _ = fs::create_dir("/dev/char");
    let nodes =
        plan.edits.device_nodes.iter().filter(|node| node.node_type == Some(NodeType::Char));
    for node in nodes.filter(|node| node.on_host().exists()) {
        let _ = symlink(node.on_host(), format!("/dev/char/{}:{}", node.major, node.minor));
    }
}
