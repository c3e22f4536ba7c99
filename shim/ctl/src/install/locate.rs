//! Where each engine keeps its configuration, going by how its daemon is started.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::Result;
use gpushim_host::log::PassOver;
use gpushim_host::system::files::names_in;
use serde::Deserialize;

use super::disk;
use super::engine::Engine;
use super::format::Format;
use super::plan::{containerd, k3s};
use super::service::Launch;
use crate::caller::{is_root, on_path, xdg_dir};

/// The file (for enroot, the directory) that an install changes when `--config` is not given.
pub fn default_config(engine: Engine, launch: &Launch) -> Result<PathBuf> {
    if let Some(path) = required_file(engine, launch) {
        return Ok(path);
    }
    Ok(match engine {
        Engine::Docker => config_dir()?.join("docker/daemon.json"),
        Engine::Podman => config_dir()?.join("containers/containers.conf.d/50-gpushim.conf"),
        Engine::Enroot if is_root() => enroot_system_dir(),
        Engine::Enroot => config_dir()?.join("enroot"),
        Engine::Containerd => containerd::MAIN_FILE.into(),
        Engine::K3s => k3s_template(launch),
        Engine::Crio => crio_dir(launch).map_or(crio_main(launch), |d| d.join("99-gpushim.conf")),
        Engine::Slurm => slurm_conf(launch).with_file_name("oci.conf"),
    })
}

/// The file that a flag or a variable names, without which the engine does not start.
pub fn required_file(engine: Engine, launch: &Launch) -> Option<PathBuf> {
    let flag = match engine {
        Engine::Docker => launch.flag(&["config-file"]),
        Engine::Containerd => launch.flag(&["config", "c"]),
        Engine::Podman => return path_variable("CONTAINERS_CONF"),
        _ => None,
    };
    Some(launch.path(&flag?))
}

fn config_dir() -> Result<PathBuf> {
    if is_root() { Ok("/etc".into()) } else { xdg_dir("XDG_CONFIG_HOME", ".config") }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Podman's files, in the order in which it reads them. `config` is listed if it would be one.
pub fn podman_files(config: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::from_iter(path_variable("CONTAINERS_CONF"));
    if paths.is_empty() {
        paths.push("/usr/share/containers/containers.conf".into());
        for dir in ["/etc".into(), config_dir()?].map(|dir| dir.join("containers")) {
            paths.push(dir.join("containers.conf"));
            paths.extend(disk::glob_with(&dir.join("containers.conf.d/*.conf"), config));
        }
    }
    paths.extend(path_variable("CONTAINERS_CONF_OVERRIDE"));
    Ok(paths)
}

/// CRI-O's files, in the order in which it reads them. `config` is listed if it would be one.
pub fn crio_files(launch: &Launch, config: &Path) -> Vec<PathBuf> {
    let drop_ins = crio_dir(launch).map(|dir| disk::glob_with(&dir.join("**/*"), config));
    [crio_main(launch)].into_iter().chain(drop_ins.into_iter().flatten()).collect()
}

fn crio_main(launch: &Launch) -> PathBuf {
    let flag = launch.flag(&["config", "c"]).or(launch.variable("CONTAINER_CONFIG"));
    flag.map_or("/etc/crio/crio.conf".into(), |flag| launch.path(&flag))
}

fn crio_dir(launch: &Launch) -> Option<PathBuf> {
    match launch.flag(&["config-dir", "d"]).or(launch.variable("CONTAINER_CONFIG_DIR")) {
        Some(flag) if flag.value.is_empty() => None,
        Some(flag) => Some(launch.path(&flag)),
        None => Some("/etc/crio/crio.conf.d".into()),
    }
}

fn slurm_conf(launch: &Launch) -> PathBuf {
    match launch.flag(&["f"]).or(launch.variable("SLURM_CONF")) {
        Some(flag) => launch.path(&flag),
        None => env::var_os("SLURM_CONF").map_or("/etc/slurm/slurm.conf".into(), PathBuf::from),
    }
}

/// The directory of enroot's system-wide configuration.
pub fn enroot_system_dir() -> PathBuf {
    if let Some(dir) = env::var_os("ENROOT_SYSCONF_PATH") {
        return dir.into();
    }
    // An enroot that was built from source has its `etc` directory beside its `bin` directory.
    if let Some(program) = on_path("enroot")
        && let Some(program) = program.canonicalize().pass_over("cannot resolve the path of enroot")
        && let Some(bin) = program.parent()
        && bin.with_file_name("etc/enroot").exists()
    {
        return bin.with_file_name("etc/enroot");
    }
    "/etc/enroot".into()
}

/// The template that exists, or else the one for the configuration version that k3s generates.
fn k3s_template(launch: &Launch) -> PathBuf {
    let dir = k3s_data_dir(launch).join("agent/etc/containerd");
    let (v3, v2) = (dir.join(k3s::V3_TEMPLATE), dir.join(k3s::V2_TEMPLATE));
    let generates_v3 = || {
        let read = || Format::Toml.parse(&fs::read_to_string(dir.join(k3s::GENERATED_FILE))?);
        read()
            .pass_over("cannot read k3s's config.toml")
            .is_some_and(|config| config["version"] == 3)
    };
    if v3.exists() || (!v2.exists() && generates_v3()) { v3 } else { v2 }
}

/// k3s takes a setting from its flags, else from its YAML files, else from its environment.
fn k3s_data_dir(launch: &Launch) -> PathBuf {
    #[derive(Deserialize)]
    struct Settings {
        #[serde(rename = "data-dir", alias = "d")]
        data_dir: Option<PathBuf>,
    }

    let main = launch.variable("K3S_CONFIG_FILE").or(launch.flag(&["config", "c"]));
    let main = main.map_or("/etc/rancher/k3s/config.yaml".into(), |flag| launch.path(&flag));
    let dir = PathBuf::from(format!("{}.d", main.display()));
    let mut names = names_in(&dir);
    names.retain(|name| name.ends_with(".yaml") || name.ends_with(".yml"));
    let read = |path: PathBuf| {
        let text = fs::read_to_string(&path).pass_over(path.display())?;
        // The parser's message could quote the cluster's token, so it is not logged.
        serde_saphyr::from_str::<Settings>(&text).ok()?.data_dir
    };
    let in_files = names.iter().rev().map(|name| dir.join(name)).chain([main]).find_map(read);
    let flag = launch.flag(&["data-dir", "d"]).map(|flag| launch.path(&flag));
    let variable = launch.variable("K3S_DATA_DIR").map(|flag| launch.path(&flag));
    flag.or(in_files).or(variable).unwrap_or("/var/lib/rancher/k3s".into())
}
