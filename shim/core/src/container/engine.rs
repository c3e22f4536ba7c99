//! Telling the files that an engine makes for one start from those of a user, which last and may be shared.

use std::path::Path;

/// Whether an engine writes the bundle in `dir` anew for each start. `dir` must be absolute.
pub fn made_bundle(dir: &Path) -> bool {
    let mut names = dir.iter().rev().map(|name| name.to_str().unwrap_or_default());
    let [name, parent, grandparent] = [(); 3].map(|()| names.next().unwrap_or_default());
    let containerd = grandparent.starts_with("io.containerd.runtime.");
    let slurm = name.starts_with("task-") && parent.starts_with("oci-job");
    let buildkit =
        parent == "executor" && (grandparent == "buildkit" || grandparent.starts_with("runc-"));
    containerd || is_podmans_or_crios(dir) || slurm || buildkit
}

/// Whether `dir` is a bundle in the storage that Podman and CRI-O share.
pub fn is_podmans_or_crios(dir: &Path) -> bool {
    let storage = dir.iter().nth_back(2).and_then(|name| name.to_str());
    dir.ends_with("userdata") && storage.is_some_and(|name| name.ends_with("-containers"))
}

/// Whether containerd, Podman or CRI-O wrote this file for a single `exec --process`.
pub fn made_process_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let suffix =
        ["runc-process", "exec-process-"].iter().find_map(|start| name.strip_prefix(start));
    suffix.is_some_and(|random| !random.is_empty() && random.bytes().all(|b| b.is_ascii_digit()))
}
