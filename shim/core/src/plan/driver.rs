//! The driver's control nodes and files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::draft::Draft;
use crate::facts::GpuFacts;
use crate::facts::gpu::{Driver, Gpu, GpuSet};
use crate::loader_cache;
use crate::wire::driver::{DIR_IN_DEV, DIR_IN_ROOT, DIRS, DriverMount, data_path};

const USUAL_COMPAT_DIR: &str = "/usr/local/cuda/compat";
const MAX_COMPAT_DIRS: usize = 8;

/// For each graphics loader: the directory of its vendor files, the variable that names more of them,
/// and the default that must be repeated because the variable replaces it.
const LOADER_VARIABLES: [(&str, &str, &str); 4] = [
    ("/usr/share/glvnd/egl_vendor.d", "__EGL_VENDOR_LIBRARY_DIRS", "/usr/share/glvnd/egl_vendor.d"),
    ("/usr/share/egl/egl_external_platform.d", "__EGL_EXTERNAL_PLATFORM_CONFIG_DIRS", ""),
    ("/etc/vulkan/icd.d", "VK_ADD_DRIVER_FILES", ""),
    ("/etc/OpenCL/vendors", "OCL_ICD_VENDORS", ""),
];

pub fn drop_toolkit_hook(draft: &mut Draft) {
    if draft.container.calls_toolkit_hook() {
        draft.plan.drops_toolkit_hook = true;
        draft.note("NVIDIA's prestart hook", "dropped, as gpushim does its work");
    }
}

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
    set_search_paths(draft, &mut mount, facts.root_is_read_only);
    draft.plan.driver = Some(mount);
    Ok(())
}

/// The driver for a container of which nothing is known but the GPUs that it may use.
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

/// The driver hook normally registers the driver in the image's files. Variables take over wherever
/// it cannot write, or where the image's search path would win.
fn set_search_paths(draft: &mut Draft, mount: &mut DriverMount, root_is_read_only: bool) {
    let mounts = &draft.container.bundle.mounts;
    let is_unwritable = |path: &str| {
        root_is_read_only || mounts.iter().any(|m| Path::new(path).starts_with(&m.destination))
    };
    let dir = mount.dir.display().to_string();
    // A container with no PATH uses the default one, which finds the hook's links in /usr/bin.
    if let Some(path) = draft.env("PATH") {
        set_joined(draft, "PATH", [&path, &format!("{dir}/bin")], "for nvidia-smi");
    }

    let lib = format!("{dir}/lib");
    let library_path = draft.env("LD_LIBRARY_PATH").unwrap_or_default();
    let compat_dirs: Vec<_> =
        library_path.split(':').filter(|dir| is_compat_dir(dir)).take(MAX_COMPAT_DIRS).collect();
    mount.on_library_path = !compat_dirs.is_empty() || is_unwritable(loader_cache::PATH);
    if !compat_dirs.is_empty() {
        // The list is empty on a card that cannot use compat libraries, and must stay so.
        if !mount.compat_dirs.is_empty() {
            mount.compat_dirs.splice(0..0, compat_dirs.iter().map(PathBuf::from));
        }
        let reason = "the image's compat libraries must win only where they fit the driver";
        set_joined(draft, "LD_LIBRARY_PATH", [&lib, &library_path], reason);
    } else if mount.on_library_path {
        let reason = "gpushim cannot write the loader's cache";
        set_joined(draft, "LD_LIBRARY_PATH", [&library_path, &lib], reason);
    }

    for (files, variable, default) in LOADER_VARIABLES {
        if mount.files.has_data_below(files)
            && is_unwritable(files)
            && draft.env(variable).is_none()
        {
            let drivers_copy = mount.dir.join(data_path(files.as_ref()));
            let reason = format!("gpushim cannot write to {files}");
            set_joined(draft, variable, [&drivers_copy.to_string_lossy(), default], &reason);
        }
    }
}

fn is_compat_dir(dir: &str) -> bool {
    dir.starts_with('/') && dir.contains("cuda") && dir.trim_end_matches('/').ends_with("compat")
}

/// Sets a search path to two lists joined, unless the first list includes the second.
fn set_joined(draft: &mut Draft, variable: &str, lists: [&str; 2], reason: &str) {
    let value = match lists {
        [list, ""] | ["", list] => list.to_owned(),
        [first, second] if first.split(':').any(|dir| dir == second) => return,
        _ => lists.join(":"),
    };
    draft.set_env(variable, &value, reason);
}

fn dri_links(gpu: &Gpu) -> impl Iterator<Item = (String, String)> {
    gpu.display.iter().filter_map(|node| {
        let name = node.path.to_str()?.strip_prefix("/dev/dri/")?;
        let role = if name.starts_with("card") { "card" } else { "render" };
        Some((format!("pci-{}-{role}", gpu.info.pci), name.to_owned()))
    })
}
