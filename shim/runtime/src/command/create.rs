//! `create` and `run`, which edit the bundle, and `restore`, which cannot.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Error, Result, ensure};
use gpushim_cdi::NodeType;
use gpushim_cdi::bundle::Bundle;
use gpushim_config::Config;

use super::line::{CommandLine, Target};
use super::runtime::Runtime;
use crate::apply::apply;
use crate::container::Container;
use crate::plan::{Decision, Plan};
use crate::record::{Record, Records};
use crate::request::Request;
use crate::{resolve, subprocess};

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
    let is_in_use = || runtime.state(target.id, line.root).is_some();
    if earlier.is_some() && is_in_use() {
        return Ok(Vec::new());
    }
    if let Some(records) = earlier {
        records.remove(target.id);
    }

    let Some((container, bundle)) = Container::open(target.bundle, &target.file)? else {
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
    } else if runtime.may_know(target.id, line.root) && is_in_use() {
        return Ok(Vec::new());
    } else {
        runtime.check(&plan)?;
        let record =
            Record::new(target.id, (&runtime.0, line.root), &plan, &container, bundle.path())?;
        edit(&record, &plan, &container, &bundle, &records?)?;
        if line.systemd_cgroup {
            link_for_systemd(&plan);
        }
    }
    decisions.extend(plan.decisions);
    Ok(decisions)
}

/// A restore runs no hook that could bring the driver, and CRIU knows nothing of our mounts.
pub fn check_restore(target: &Target, config: &Config) -> Result<()> {
    let Some((container, _)) = Container::open(target.bundle, &target.file)? else { return Ok(()) };
    ensure!(
        resolve(&container, config)?.is_none_or(|plan| plan.changes_nothing()),
        "a container with devices from gpushim cannot be restored from a checkpoint; start it anew"
    );
    Ok(())
}

fn edit(
    record: &Record,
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
    records.write(&record.id, record)?;
    bundle
        .save(document)
        .with_context(|| cannot_write(bundle))
        .inspect_err(|_| records.remove(&record.id))
}

fn cannot_write(bundle: &Bundle) -> String {
    format!("cannot write {} (the bundle's folder must be writable)", bundle.path().display())
}

/// runc tells systemd of a device by its `/dev/char` link, and NVIDIA's nodes get none from udev.
/// Without one, the container loses the device at the next `systemctl daemon-reload`.
fn link_for_systemd(plan: &Plan) {
    let _ = fs::create_dir("/dev/char");
    let nodes =
        plan.edits.device_nodes.iter().filter(|node| node.node_type == Some(NodeType::Char));
    for node in nodes.filter(|node| node.on_host().exists()) {
        let _ = symlink(node.on_host(), format!("/dev/char/{}:{}", node.major, node.minor));
    }
}
