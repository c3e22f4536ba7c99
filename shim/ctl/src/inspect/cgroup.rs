//! What a process's cgroups reveal: its container, and the cgroup that controls its devices.

use std::path::PathBuf;

use procfs::ProcessCGroup;

/// Whether `name` is long enough to be the start of an ID. A name such as "db" is not.
pub fn can_be_id_prefix(name: &str) -> bool {
    name.len() >= 8
}

/// The parts of the cgroup paths that could be a container's ID. Engines name a cgroup `ID`,
/// `docker-ID.scope` or `slice:cri-containerd:ID`.
pub fn container_ids(cgroups: &[ProcessCGroup]) -> impl Iterator<Item = &str> {
    let names = cgroups.iter().flat_map(|cgroup| cgroup.pathname.split('/'));
    // conmon's cgroup is named after the container too, but conmon runs outside it.
    names.filter(|name| !name.contains("conmon")).flat_map(|name| {
        let last_word = name.trim_end_matches(".scope").rsplit(['-', ':']).next().unwrap_or(name);
        [name, last_word]
    })
}

/// The directory of the cgroup that decides which devices the process can open.
pub fn device_cgroup(cgroups: &[ProcessCGroup]) -> Option<PathBuf> {
    if let Some(v1) = cgroups.iter().find(|cgroup| cgroup.controllers == ["devices"]) {
        return Some(format!("/sys/fs/cgroup/devices{}", v1.pathname).into());
    }
    let v2 = cgroups.iter().find(|cgroup| cgroup.hierarchy == 0)?;
    Some(format!("/sys/fs/cgroup{}", v2.pathname).into())
}

#[cfg(test)]
mod tests {
    use procfs::{FromBufRead, ProcessCGroups};

    use super::*;

    fn parse(text: &str) -> Vec<ProcessCGroup> {
        ProcessCGroups::from_buf_read(text.as_bytes()).unwrap().0
    }

    #[test]
    fn each_engines_cgroup_names_its_container() {
        for (text, is_inside) in [
            ("0::/docker/abc123", true),
            ("0::/system.slice/docker-abc123.scope", true),
            ("0::/system.slice/pod.slice:cri-containerd:abc123", true),
            ("0::/machine.slice/libpod-abc123.scope/container", true),
            ("0::/machine.slice/libpod-conmon-abc123.scope", false),
            ("0::/docker/abc1234", false),
        ] {
            assert_eq!(container_ids(&parse(text)).any(|id| id == "abc123"), is_inside, "{text}");
        }
    }

    #[test]
    fn the_v1_devices_controller_wins_over_the_unified_hierarchy() {
        let dir = |text| device_cgroup(&parse(text)).unwrap();
        assert_eq!(dir("0::/a\n4:devices:/b\n"), PathBuf::from("/sys/fs/cgroup/devices/b"));
        assert_eq!(dir("3:cpu:/b\n0::/a\n"), PathBuf::from("/sys/fs/cgroup/a"));
    }
}
