//! The parts of the driver that a container gets: its files, and the device nodes that belong to no
//! single GPU.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::draft::Draft;
use super::search_paths;
use crate::facts::GpuFacts;
use crate::facts::gpu::{Driver, Gpu, GpuSet};
use crate::wire::driver::{DIR_IN_DEV, DIR_IN_ROOT, DIRS, DriverMount};

const USUAL_COMPAT_DIR: &str = "/usr/local/cuda/compat";

pub fn add(draft: &mut Draft, facts: &GpuFacts, own: &GpuSet) -> Result<()> {
    let inventory = &facts.inventory;
    let driver = inventory.loaded_driver()?;
    draft.give(&driver.control_nodes);
    for (asked, edits) in draft.request.companions.iter().zip(facts.companions.iter().flatten()) {
        draft.give(&edits.device_nodes);
        draft.mount(&edits.mounts);
        match edits.device_nodes.len() {
            0 => draft.warn(asked, "this host has no such device"),
            count => draft.note(asked, format!("{count} of the driver's device nodes")),
        }
    }
    if !inventory.vendor.table().injects_driver {
        return Ok(());
    }
    if let Some(path) = mounted_driver(draft, driver) {
        draft.note("driver", format!("not added, as {} is mounted already", path.display()));
        return Ok(());
    }
    draft.mount(&driver.sockets);

    let own: Vec<&Gpu> = own.iter().map(|gpu| &inventory.gpus[*gpu]).collect();
    // A container with no own GPU may end up using any of them.
    let mut mount = if own.is_empty() {
        generic_mount(driver, &inventory.gpus)
    } else {
        generic_mount(driver, own.iter().copied())
    };
    fit_to_container(draft, &mut mount, &own);
    search_paths::set(draft, &mut mount, facts.root_is_read_only);
    draft.plan.driver = Some(mount);
    Ok(())
}

/// The driver mount for a container when only its possible GPUs are known.
pub fn generic_mount<'a>(driver: &Driver, gpus: impl IntoIterator<Item = &'a Gpu>) -> DriverMount {
    // On a consumer card, a forward-compatibility library fails with CUDA error 804.
    let is_consumer = |gpu: &Gpu| ["GeForce", "TITAN"].iter().any(|n| gpu.info.model.contains(n));
    let has_consumer_card = gpus.into_iter().any(is_consumer);
    DriverMount {
        dir: DIR_IN_DEV.into(),
        version: driver.version.clone(),
        files: driver.files.clone(),
        gpu_mask: None,
        compat_dirs: if has_consumer_card { Vec::new() } else { vec![USUAL_COMPAT_DIR.into()] },
        dri_links: Vec::new(),
        on_library_path: false,
    }
}

/// The mount point of a driver that the user, a CDI spec or an outer gpushim has already mounted.
fn mounted_driver(draft: &Draft, driver: &Driver) -> Option<PathBuf> {
    let versioned = format!("libcuda.so.{}", driver.version);
    let is_driver = |path: &&Path| {
        let is_substitute = path.iter().any(|dir| dir == "stubs" || dir == "compat");
        DIRS.iter().any(|dir| *path == Path::new(dir))
            || path.ends_with(&versioned)
            || (path.ends_with("libcuda.so.1") && !is_substitute)
    };
    draft.mount_points().find(is_driver).map(PathBuf::from)
}

fn fit_to_container(draft: &mut Draft, mount: &mut DriverMount, own: &[&Gpu]) {
    // The same enroot image can be started with and without a private /dev. It has only one loader
    // cache, so the driver must be in the same place both times.
    if !draft.container.has_private_dev() || draft.start.caller.is_enroot {
        mount.dir = DIR_IN_ROOT.into();
    } else if !draft.mount_points().any(|path| path.starts_with("/dev/dri")) {
        mount.dri_links = own.iter().flat_map(|gpu| dri_links(gpu)).collect();
    }
    let files = &mount.files;
    let has_graphics =
        files.has_data_below("/etc/vulkan") || files.has_data_below("/usr/share/glvnd");
    if has_graphics && !own.is_empty() {
        let bits = own.iter().map(|gpu| 1u64.checked_shl(gpu.info.minor).unwrap_or(0));
        mount.gpu_mask = Some(bits.fold(0, |mask, bit| mask | bit));
    }
    let (libraries, programs) = (files.libraries().count(), files.programs.len());
    draft.note(
        format!("driver {}", mount.version),
        format!(
            "{libraries} libraries and {programs} programs, read-only in {}",
            mount.dir.display()
        ),
    );
}

fn dri_links(gpu: &Gpu) -> impl Iterator<Item = (String, String)> {
    gpu.display.iter().filter_map(|node| {
        let name = node.path.to_str()?.strip_prefix("/dev/dri/")?;
        let role = if name.starts_with("card") { "card" } else { "render" };
        Some((format!("pci-{}-{role}", gpu.info.pci), name.to_owned()))
    })
}
