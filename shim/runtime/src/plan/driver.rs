//! The driver's control nodes and files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::Mount;
use serde::{Deserialize, Serialize};

use super::{Inputs, Plan, gpus};
use crate::allocation::GpuSet;
use crate::container::Container;
use crate::node::gpu::{Driver, Gpu, Vendor};
use crate::node::nvidia::{DriverFiles, PackedFiles, UnreadFiles};

/// The engines make `/dev` a tmpfs, so a folder there can be made on a read-only filesystem, leaves
/// nothing in the image, and cannot be redirected by the image's links.
const DIR_IN_DEV: &str = "/dev/gpushim";
const DIR_IN_ROOT: &str = "/.gpushim";
const USUAL_COMPAT_DIR: &str = "/usr/local/cuda/compat";

/// A folder of vendor files, the variable that adds to a loader's search, and what it replaces.
const LOADER_VARIABLES: [(&str, &str, &str); 4] = [
    ("/usr/share/glvnd/egl_vendor.d", "__EGL_VENDOR_LIBRARY_DIRS", "/usr/share/glvnd/egl_vendor.d"),
    ("/usr/share/egl/egl_external_platform.d", "__EGL_EXTERNAL_PLATFORM_CONFIG_DIRS", ""),
    ("/etc/vulkan/icd.d", "VK_ADD_DRIVER_FILES", ""),
    ("/etc/OpenCL/vendors", "OCL_ICD_VENDORS", ""),
];

/// A tmpfs in the container, and what the driver hook puts in it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DriverMount<Files = DriverFiles> {
    pub dir: PathBuf,
    pub version: String,
    pub files: Files,
    /// The GPUs that EGL and Vulkan are to list, as a bit for each minor.
    pub gpu_mask: Option<u64>,
    /// Where the image may keep CUDA's forward-compatibility libraries.
    pub compat_dirs: Vec<PathBuf>,
    /// Names in `/dev/dri/by-path`, and the nodes that they lead to.
    pub dri_links: Vec<(String, String)>,
    /// `LD_LIBRARY_PATH` names the libraries, so the container can do without the loader's cache.
    pub on_library_path: bool,
}

impl DriverMount {
    /// Every place that the driver can have had in an image that was committed from a container.
    pub const DIRS: [&str; 2] = [DIR_IN_DEV, DIR_IN_ROOT];

    /// Where in the tmpfs the file is that programs look for at `path`.
    pub fn inner(path: &Path) -> PathBuf {
        Path::new("root").join(path.strip_prefix("/").unwrap_or(path))
    }
}

impl DriverMount<UnreadFiles> {
    /// For a container of which nothing is known but its GPUs.
    pub fn new<'a>(driver: &Driver, mut gpus: impl Iterator<Item = &'a Gpu>) -> Self {
        // On these, a forward-compatibility library fails with CUDA error 804.
        let consumer =
            gpus.any(|gpu| ["GeForce", "TITAN"].iter().any(|n| gpu.facts.model.contains(n)));
        Self {
            dir: DIR_IN_DEV.into(),
            version: driver.version.clone(),
            files: driver.files.list.clone(),
            gpu_mask: None,
            compat_dirs: if consumer { Vec::new() } else { vec![USUAL_COMPAT_DIR.into()] },
            dri_links: Vec::new(),
            on_library_path: false,
        }
    }

    pub fn tmpfs(&self) -> Mount {
        Mount {
            host_path: "tmpfs".into(),
            container_path: self.dir.clone(),
            options: ["nosuid", "nodev", "mode=755", "size=64m"].map(String::from).into(),
            fs_type: Some("tmpfs".into()),
            ..Mount::default()
        }
    }

    /// As the hook reads it.
    pub fn read(&self) -> Result<DriverMount> {
        Ok(serde_json::from_str(&serde_json::to_string(self)?)?)
    }
}

pub(super) fn drop_toolkit_hook(plan: &mut Plan, container: &Container) {
    if container.calls_toolkit_hook() {
        plan.drops_toolkit_hook = true;
        plan.note("NVIDIA's prestart hook", "dropped, as gpushim does its work");
    }
}

pub(super) fn add(plan: &mut Plan, inputs: &Inputs, own: &GpuSet) -> Result<()> {
    let Inputs { container, request, inventory, .. } = *inputs;
    let driver = gpus::driver(inventory)?;
    driver.control_nodes.iter().for_each(|node| plan.give(node, container));
    if inventory.vendor == Vendor::Amd {
        return Ok(());
    }
    for (asked, edits) in request.extras.iter().zip(&inventory.extras) {
        edits.device_nodes.iter().for_each(|node| plan.give(node, container));
        edits.mounts.iter().for_each(|mount| plan.mount(mount, container));
        match edits.device_nodes.len() {
            0 => plan.warn(asked.to_string(), "this node has no such device"),
            count => plan.note(asked.to_string(), format!("{count} of the driver's nodes")),
        }
    }

    let versioned = format!("libcuda.so.{}", driver.version);
    let is_driver = |path: &&PathBuf| {
        let is_substitute = path.iter().any(|dir| dir == "stubs" || dir == "compat");
        DriverMount::DIRS.iter().any(|dir| *path == Path::new(dir))
            || path.ends_with(&versioned)
            || path.ends_with("libcuda.so.1") && !is_substitute
    };
    let present = plan.destinations(container).find(is_driver).cloned();
    if let Some(path) = present {
        plan.note("driver", format!("not added, as {} is mounted already", path.display()));
        return Ok(());
    }
    driver.sockets.iter().for_each(|socket| plan.mount(socket, container));
    let own: Vec<&Gpu> = own.iter().map(|gpu| &inventory.gpus[*gpu]).collect();
    add_files(plan, inputs, driver, &own);
    Ok(())
}

fn add_files(plan: &mut Plan, inputs: &Inputs, driver: &Driver, own: &[&Gpu]) {
    let (container, bundle) = (inputs.container, &inputs.container.bundle);
    let unknown = inputs.inventory.gpus.iter().filter(|_| own.is_empty());
    let mut mount = DriverMount::new(driver, own.iter().copied().chain(unknown));
    // An enroot image is started with and without a /dev of its own, and has one loader cache.
    if !container.has_private_dev() || container.under_enroot {
        mount.dir = DIR_IN_ROOT.into();
    } else if !plan.destinations(container).any(|path| path.starts_with("/dev/dri")) {
        mount.dri_links = own.iter().flat_map(|gpu| dri_links(gpu)).collect();
    }
    let has_in = |dir: &str| driver.files.data_dirs.iter().any(|data| data.starts_with(dir));
    if !own.is_empty() && (has_in("/etc/vulkan") || has_in("/usr/share/glvnd")) {
        let bits = own.iter().map(|gpu| 1u64.checked_shl(gpu.facts.minor).unwrap_or(0));
        mount.gpu_mask = Some(bits.fold(0, |mask, bit| mask | bit));
    }
    let dir = mount.dir.display().to_string();
    let PackedFiles { libraries, programs, .. } = driver.files;
    plan.note(
        format!("driver {}", driver.version),
        format!("{libraries} libraries and {programs} programs, read-only in {dir}"),
    );

    // With no PATH, the default one has the links in /usr/bin.
    if let Some(path) = plan.env("PATH", container).map(String::from) {
        set_list(plan, "PATH", [&path, &format!("{dir}/bin")], "for nvidia-smi");
    }
    let unwritable = |path: &Path| {
        inputs.inventory.root_is_read_only
            || bundle.mounts.iter().any(|m| path.starts_with(&m.destination))
    };
    let (lib, library_path) = (format!("{dir}/lib"), plan.env("LD_LIBRARY_PATH", container));
    let library_path = library_path.unwrap_or_default().to_owned();
    let compat_dirs: Vec<_> =
        library_path.split(':').filter(|dir| is_compat_dir(dir)).take(8).collect();
    mount.on_library_path = !compat_dirs.is_empty() || unwritable("/etc/ld.so.cache".as_ref());
    if !compat_dirs.is_empty() {
        if !mount.compat_dirs.is_empty() {
            mount.compat_dirs.splice(0..0, compat_dirs.iter().map(PathBuf::from));
        }
        let reason = "the image's compat libraries must win only where they fit the driver";
        set_list(plan, "LD_LIBRARY_PATH", [&lib, &library_path], reason);
    } else if mount.on_library_path {
        set_list(
            plan,
            "LD_LIBRARY_PATH",
            [&library_path, &lib],
            "the loader's cache is not ours to write",
        );
    }
    for (files, variable, replaced) in LOADER_VARIABLES {
        if has_in(files) && unwritable(files.as_ref()) && plan.env(variable, container).is_none() {
            let ours = mount.dir.join(DriverMount::inner(files.as_ref()));
            set_list(
                plan,
                variable,
                [&ours.to_string_lossy(), replaced],
                &format!("{files} is not ours to write"),
            );
        }
    }
    plan.driver = Some(mount);
}

fn is_compat_dir(dir: &str) -> bool {
    dir.starts_with('/') && dir.contains("cuda") && dir.trim_end_matches('/').ends_with("compat")
}

fn set_list(plan: &mut Plan, variable: &str, lists: [&str; 2], reason: &str) {
    let value = match lists {
        [list, ""] | ["", list] => list.to_owned(),
        [first, last] if first.split(':').any(|dir| dir == last) => return,
        _ => lists.join(":"),
    };
    plan.set_env(variable, &value, reason);
}

fn dri_links(gpu: &Gpu) -> impl Iterator<Item = (String, String)> {
    let pci = gpu.facts.pci.to_string();
    gpu.display.iter().filter_map(move |node| {
        let name = node.path.to_str()?.strip_prefix("/dev/dri/")?;
        let role = if name.starts_with("card") { "-card" } else { "-render" };
        Some((["pci-", &pci, role].concat(), name.to_owned()))
    })
}
