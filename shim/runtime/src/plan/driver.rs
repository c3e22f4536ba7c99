//! The driver's control nodes and files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use gpushim_cdi::Mount;
use gpushim_config::Gpus;
use serde::{Deserialize, Serialize};

use super::gpus::NO_DRIVER;
use super::{Inputs, Plan};
use crate::allocation::GpuSet;
use crate::node::nvidia::DriverFiles;

/// The engines make `/dev` a tmpfs, so a folder there can be made on a read-only filesystem, leaves
/// nothing in the image, and cannot be redirected by the image's links.
const DIR_IN_DEV: &str = "/dev/gpushim";
const DIR_IN_ROOT: &str = "/.gpushim";

/// A tmpfs in the container, and what the driver hook puts in it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverMount {
    pub dir: PathBuf,
    pub files: DriverFiles,
    /// `LD_LIBRARY_PATH` names the libraries, so the container can do without the loader's cache.
    pub on_library_path: bool,
}

impl DriverMount {
    /// Every place that the driver can have had in an image that was committed from a container.
    pub const DIRS: [&str; 2] = [DIR_IN_DEV, DIR_IN_ROOT];

    pub fn tmpfs(&self) -> Mount {
        Mount {
            host_path: "tmpfs".into(),
            container_path: self.dir.clone(),
            options: ["nosuid", "nodev", "mode=755", "size=64m"].map(String::from).into(),
            fs_type: Some("tmpfs".into()),
        }
    }
}

pub(super) fn add(plan: &mut Plan, inputs: &Inputs, own: &GpuSet) -> Result<()> {
    let Inputs { container, request, inventory, .. } = *inputs;
    let bundle = &container.bundle;
    let driver = match &request.vendor_gpus {
        Some(asked) if asked.value == Gpus::None => {
            inventory.driver.as_ref().with_context(|| format!("{asked}: {NO_DRIVER}"))?
        }
        _ if own.is_empty() => return Ok(()),
        _ => inventory.driver.as_ref().context(NO_DRIVER)?,
    };

    let destinations = (bundle.mounts.iter().map(|mount| &mount.destination))
        .chain(plan.edits.mounts.iter().map(|mount| &mount.container_path));
    let destinations: Vec<PathBuf> = destinations.cloned().collect();
    for node in &driver.control_nodes {
        plan.give(node, container);
    }
    let mut names = destinations.iter().filter_map(|path| path.file_name()?.to_str());
    if let Some(name) = names.find(|name| name.starts_with("libcuda.so")) {
        plan.note("driver", format!("not added, as {name} is mounted already"));
        return Ok(());
    }

    let private_dev = bundle.mount_at("/dev").is_some_and(|dev| dev.is_new_tmpfs());
    let dir = if private_dev { DIR_IN_DEV } else { DIR_IN_ROOT };
    let (libraries, programs) = (driver.files.libraries.len(), driver.files.programs.len());
    plan.note(
        format!("driver {}", driver.version),
        format!("{libraries} libraries and {programs} programs, read-only in {dir}"),
    );
    let sockets =
        driver.sockets.iter().filter(|socket| !destinations.contains(&socket.container_path));
    plan.edits.mounts.extend(sockets.cloned());

    // With no PATH, the default one has the links in /usr/bin.
    if plan.env("PATH", container).is_some() {
        append_dir(plan, inputs, "PATH", &format!("{dir}/bin"), "for nvidia-smi");
    }
    let etc_is_mounted =
        ["/etc", "/etc/ld.so.cache"].iter().any(|path| bundle.mount_at(path).is_some());
    let on_library_path = etc_is_mounted || inventory.root_is_read_only;
    if on_library_path {
        let reason = "the loader's cache is not ours to write";
        append_dir(plan, inputs, "LD_LIBRARY_PATH", &format!("{dir}/lib"), reason);
    }
    plan.driver =
        Some(DriverMount { dir: dir.into(), files: driver.files.clone(), on_library_path });
    Ok(())
}

fn append_dir(plan: &mut Plan, inputs: &Inputs, variable: &str, dir: &str, reason: &str) {
    let value = match plan.env(variable, inputs.container).unwrap_or_default() {
        list if list.split(':').any(|listed| listed == dir) => return,
        "" => dir.to_owned(),
        list => format!("{list}:{dir}"),
    };
    plan.edits.env.push(format!("{variable}={value}"));
    plan.note(format!("{variable} gains {dir}"), reason);
}
