//! The files beside the libraries: what tells EGL, Vulkan, OpenCL and X of the driver, and firmware.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use gpushim::node::nvidia::Content;
use gpushim::sys::{attribute, names_in};
use serde_json::Value;

use super::files::DriverRoot;

/// Where a host may keep vendor files. GKE has them at the top of its driver's folder.
const HOST_DIRS: [&str; 4] = ["/etc", "/usr/local/share", "/usr/share", "/"];

/// The container's folder, a folder below both, and the word that marks a file in it as NVIDIA's.
const VENDOR_FILES: [(&str, &str, &str); 7] = [
    ("/etc", "OpenCL/vendors", "nvidia"),
    ("/etc", "vulkan/icd.d", "nvidia"),
    ("/etc", "vulkan/implicit_layer.d", "nvidia"),
    ("/usr/share", "X11/xorg.conf.d", "nvidia"),
    ("/usr/share", "egl/egl_external_platform.d", "nvidia"),
    ("/usr/share", "glvnd/egl_vendor.d", "nvidia"),
    ("/usr/share", "nvidia", "nvoptix.bin"),
];

/// Each file by its path in a container, in order.
pub fn find(root: &DriverRoot, version: &str) -> Vec<(PathBuf, Content)> {
    let mut found = Vec::new();
    let mut add = |from: &Path, to: &Path, wanted: &dyn Fn(&str) -> bool| {
        for name in root.on_host(from).map(names_in).unwrap_or_default() {
            let source = wanted(&name).then(|| root.on_host(&from.join(&name))).flatten();
            found.extend(
                source.filter(|file| file.is_file()).map(|file| (to.join(&name), content(file))),
            );
        }
    };
    for (prefix, dir, mark) in VENDOR_FILES {
        // Red Hat has a Vulkan file for each architecture.
        let wanted = |name: &str| name.contains(mark) && !name.contains("i686");
        for host in HOST_DIRS {
            add(&Path::new(host).join(dir), &Path::new(prefix).join(dir), &wanted);
        }
    }
    let glx = format!("libglxserver_nvidia.so.{version}");
    for (kind, names) in
        [("drivers", ["nvidia_drv.so"; 2]), ("extensions", [&glx, "libglxserver_nvidia.so"])]
    {
        let to = Path::new("/usr/lib/xorg/modules").join(kind);
        let others = [
            format!("/usr/lib64/xorg/modules/{kind}"),
            format!("/usr/lib/{ARCH}-linux-gnu/nvidia/xorg"),
        ];
        for from in others.map(PathBuf::from).iter().chain([&to]) {
            // Also at the host's own path, which the driver's X configuration may name.
            [&to, from].iter().for_each(|to| add(from, to, &|name| names.contains(&name)));
        }
    }
    let firmware = Path::new("nvidia").join(version);
    let custom =
        attribute("/sys/module/firmware_class/parameters/path").filter(|dir| !dir.is_empty());
    let release = attribute("/proc/sys/kernel/osrelease").unwrap_or_default();
    let usual = ["/lib/firmware/updates", "/lib/firmware"]
        .map(|dir| [format!("{dir}/{release}"), dir.into()]);
    for dir in custom.iter().chain(usual.as_flattened()) {
        let to = Path::new("/lib/firmware").join(&firmware);
        add(&Path::new(dir).join(&firmware), &to, &|name| name.starts_with("gsp"));
    }

    // X asks for its module by the plain name, and a link in an image must not hold a version.
    for (path, _) in found.iter_mut().filter(|(path, _)| path.ends_with(&glx)) {
        path.set_file_name("libglxserver_nvidia.so");
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found.dedup_by(|later, first| later.0 == first.0);
    found
}

/// Some packages name a library by its path on the host, which a container does not have.
fn content(file: PathBuf) -> Content {
    let rewritten = match file.extension().and_then(|extension| extension.to_str()) {
        Some("icd") => {
            attribute(&file).and_then(|library| Some(format!("{}\n", library.rsplit_once('/')?.1)))
        }
        Some("json") => fs::read(&file).ok().and_then(|bytes| {
            let mut json = serde_json::from_slice(&bytes).ok()?;
            drop_library_dirs(&mut json).then(|| json.to_string())
        }),
        _ => None,
    };
    rewritten.map_or(Content::File(file), Content::Text)
}

/// Returns whether there were any.
fn drop_library_dirs(json: &mut Value) -> bool {
    if let Some((_, name)) = json["library_path"].as_str().and_then(|path| path.rsplit_once('/')) {
        json["library_path"] = name.into();
        return true;
    }
    let children: Vec<&mut Value> = match json {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    children.into_iter().map(drop_library_dirs).filter(|changed| *changed).count() > 0
}
