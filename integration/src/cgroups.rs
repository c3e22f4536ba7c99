//! The cgroups of a simulated host, which are made below the caller's cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A cgroup's directory, and the mount point of its hierarchy.
pub struct Cgroup {
    pub dir: PathBuf,
    pub mount_point: PathBuf,
}

/// Makes a cgroup in each hierarchy. A hybrid machine's v2 hierarchy is left out, because crun
/// refuses a mixture.
pub fn make() -> Result<Vec<Cgroup>> {
    let root = Path::new("/sys/fs/cgroup");
    let unified = root.join("cgroup.controllers").exists();
    let mut cgroups = Vec::new();
    for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
        let [_, controllers, current] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            continue;
        };
        let mount_point = root.join(controllers.trim_start_matches("name="));
        if controllers.is_empty() != unified || !mount_point.exists() {
            continue;
        }
        let parent = mount_point.join(current.trim_start_matches('/'));
        let dir = parent.join(format!("simnode-{:x}", fastrand::u64(..)));
        fs::create_dir(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        if controllers == "cpuset" {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(dir.join(file), fs::read(parent.join(file))?)?;
            }
        }
        cgroups.push(Cgroup { dir, mount_point });
    }
    Ok(cgroups)
}

/// Removes the cgroup at `dir` and those below it. This fails while any has a process.
pub fn remove(dir: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    fs::remove_dir(dir)
}
