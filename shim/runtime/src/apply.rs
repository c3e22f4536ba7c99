//! Writing a plan into a bundle.

use std::path::Path;

use anyhow::Result;
use gpushim_cdi::ContainerEdits;
use gpushim_cdi::bundle::{Document, view};
use oci_spec::runtime::{PosixRlimitBuilder, PosixRlimitType};

use crate::container::Container;
use crate::container::pod;
use crate::hook::{DRIVER_KEY, Hook, toolkit};
use crate::node::nvidia::UnreadFiles;
use crate::plan::{DriverMount, Plan};
use crate::record::Records;

/// `program` is this binary, which the hooks call, and `config` is the file that `bundle` will be.
pub(crate) fn apply(
    plan: &Plan,
    container: &Container,
    records: &Records,
    program: &Path,
    config: &Path,
    bundle: &mut Document,
) -> Result<()> {
    let mut edits = plan.edits.clone();
    let mut hooks = Vec::new();
    if let Some(mount) = &plan.driver {
        let root = container.root.clone();
        edits.mounts.push(mount.tmpfs());
        // Inside a user namespace the hook may have no right to read the bundle.
        if container.bundle.namespace("user").is_some() {
            hooks.push(Hook::Driver { root: Some(root), mount: mount.clone() });
        } else {
            bundle.set(&[DRIVER_KEY], mount)?;
            hooks.push(Hook::DriverInBundle { root, config: std::path::absolute(config)? });
        }
    }
    let interfaces = !plan.interfaces.is_empty();
    if interfaces {
        let namespace = container.bundle.namespace("network");
        hooks.push(Hook::Attach {
            records: records.clone(),
            interfaces: plan.interfaces.clone(),
            owner: match namespace.filter(|namespace| namespace.path.as_os_str().is_empty()) {
                Some(_) => Some(String::new()),
                None => pod::sandbox_id(&container.bundle).map(String::from),
            },
        });
    }
    hooks.push(Hook::Release { records: records.clone(), interfaces });
    for hook in hooks {
        edits.hooks.push(hook.to_cdi(program)?);
    }

    if let Some(size) = &plan.shm_size {
        resize_shm(bundle, container, size)?;
    }
    if let Some(bytes) = plan.memlock {
        limit_memlock(bundle, &["process", "rlimits"], bytes)?;
    }
    if plan.drops_toolkit_hook {
        let mut hooks = container.bundle.hooks.prestart.iter();
        let listed = bundle.list(&["hooks", "prestart"])?;
        listed.retain(|_| hooks.next().is_some_and(|hook| !toolkit::is_hook(&hook.path)));
    }
    edits.apply(bundle)
}

/// The tmpfs and the hook that fills it, for any container.
pub fn driver_edits(mount: &DriverMount<UnreadFiles>, program: &Path) -> Result<ContainerEdits> {
    let hook = Hook::Driver { root: None, mount: mount.clone() }.to_cdi(program)?;
    Ok(ContainerEdits {
        mounts: vec![mount.tmpfs()],
        hooks: vec![hook],
        ..ContainerEdits::default()
    })
}

/// Adds a memlock limit to the list at `path`, unless it has one.
pub fn limit_memlock(document: &mut Document, path: &[&str], bytes: u64) -> Result<()> {
    let limits: Vec<view::Rlimit> = document.get(path)?;
    if limits.iter().any(view::Rlimit::is_memlock) {
        return Ok(());
    }
    let limit = PosixRlimitBuilder::default().typ(PosixRlimitType::RlimitMemlock);
    document.extend(path, [limit.soft(bytes).hard(bytes).build()?])
}

/// Changes the one option, so that the mount's other fields and its place stay.
fn resize_shm(bundle: &mut Document, container: &Container, size: &str) -> Result<()> {
    let mut mounts = bundle.list(&["mounts"])?.iter_mut().zip(&container.bundle.mounts);
    let Some((text, shm)) = mounts.rfind(|(_, mount)| mount.destination == Path::new("/dev/shm"))
    else {
        return Ok(());
    };
    let mut options = shm.options.clone();
    options.retain(|option| !option.starts_with("size="));
    options.push(format!("size={size}"));
    let mut entry = Document::parse(text)?;
    entry.set(&["options"], &options)?;
    *text = entry.to_text().into();
    Ok(())
}
