//! Finding an engine's systemd unit, its drop-ins and its environment files.
//!
//! The files are read, and systemd is not asked, because it may not be running, and it does not
//! know of an edit until it is reloaded.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use gpushim_host::log::PassOver;
use gpushim_host::system::files::{self, is_same_file, names_in};

use super::launch::{Launch, Word};
use super::unit::Unit;
use crate::caller::{is_root, xdg_dir};
use crate::install::disk;
use crate::install::engine::Engine;

/// systemd's directories for the system's units, highest priority first.
const SYSTEM_DIRS: [&str; 9] = [
    "/etc/systemd/system.control",
    "/run/systemd/transient",
    "/etc/systemd/system",
    "/run/systemd/system",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
    "/run/systemd/generator.late",
];

/// How the caller's instance of `engine` is started. It is empty if nothing says.
pub fn launch(engine: Engine) -> Launch {
    let mut launch = unit_name(engine).and_then(read_unit).unwrap_or_default();
    // Another init system, or a wrapper script, passes flags that only the daemon itself shows.
    // Packages install the unit whether or not systemd runs.
    let has_systemd = Path::new("/run/systemd/system").exists();
    if engine == Engine::Docker && (!has_systemd || launch.program("dockerd").is_none()) {
        let running = running_arguments("dockerd").unwrap_or_default();
        launch.words.splice(..0, running);
    }
    launch
}

/// The command that makes `engine` read its configuration again, if it has a daemon. A reload is
/// not enough for Docker, which then keeps a default runtime that has been removed.
pub fn restart_command(engine: Engine) -> Option<String> {
    let scope = if engine == Engine::Docker && !is_root() { " --user" } else { "" };
    Some(format!("systemctl{scope} restart {}", unit_name(engine)?))
}

fn unit_name(engine: Engine) -> Option<&'static str> {
    let names: &[&str] = match engine {
        Engine::Docker => &["docker"],
        Engine::Containerd => &["containerd"],
        Engine::K3s => &["k3s", "k3s-agent"],
        Engine::Crio => &["crio"],
        Engine::Slurm => &["slurmd"],
        Engine::Podman | Engine::Enroot => &[],
    };
    names.iter().find(|name| unit_file(name).is_some()).or(names.first()).copied()
}

fn unit_file(name: &str) -> Option<PathBuf> {
    unit_dirs().iter().map(|dir| dir.join(format!("{name}.service"))).find(|path| path.exists())
}

fn read_unit(name: &str) -> Option<Launch> {
    let (dirs, main) = (unit_dirs(), unit_file(name)?);
    // Drop-ins apply in the order of their names. Of two with one name, the first found counts.
    let mut drop_ins = BTreeMap::new();
    for subdir in [format!("{name}.service.d"), "service.d".into()] {
        for dir in dirs.iter().map(|dir| dir.join(&subdir)) {
            for name in names_in(&dir) {
                if name.ends_with(".conf") && !name.starts_with('.') {
                    drop_ins.entry(name).or_insert_with_key(|name| dir.join(name));
                }
            }
        }
    }

    let (mut unit, specifiers) = (Unit::default(), specifiers(name));
    // A masked unit is a link to /dev/null, which is not read.
    unit.apply(&main, &read(&main)?, &specifiers);
    for path in drop_ins.values() {
        unit.apply(path, &read(path).unwrap_or_default(), &specifiers);
    }
    for path in unit.env_files.clone().iter().flat_map(|pattern| disk::glob(pattern.as_ref())) {
        unit.apply_env_file(&path, &read(&path).unwrap_or_default());
    }
    Some(unit.launch())
}

fn unit_dirs() -> Vec<PathBuf> {
    if is_root() {
        return SYSTEM_DIRS.map(PathBuf::from).into();
    }
    let tops = [
        xdg_dir("XDG_CONFIG_HOME", ".config").ok(),
        Some("/etc".into()),
        xdg_dir("XDG_DATA_HOME", ".local/share").ok(),
        Some("/usr/local/lib".into()),
        Some("/usr/lib".into()),
    ];
    tops.into_iter().flatten().map(|top| top.join("systemd/user")).collect()
}

fn specifiers(name: &str) -> Vec<(char, String)> {
    let (home, config) = if is_root() {
        ("/root".into(), "/etc".into())
    } else {
        let config = xdg_dir("XDG_CONFIG_HOME", ".config");
        (env::home_dir().unwrap_or_default(), config.unwrap_or_default())
    };
    vec![
        ('n', format!("{name}.service")),
        ('N', name.into()),
        ('p', name.into()),
        ('h', home.display().to_string()),
        ('E', config.display().to_string()),
    ]
}

fn read(path: &Path) -> Option<String> {
    let bytes = files::read(path, disk::MAX_FILE_BYTES).pass_over(path.display())?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The arguments of the caller's own running `program`. One in a container is not the host's.
fn running_arguments(program: &str) -> Option<Vec<Word>> {
    let uid = nix::unistd::geteuid().as_raw();
    names_in("/proc").into_iter().find_map(|pid| {
        let dir = Path::new("/proc").join(pid);
        let line = fs::read_to_string(dir.join("cmdline")).ok()?;
        let arguments = line.split_terminator('\0');
        let is_daemon = Path::new(arguments.clone().next()?).ends_with(program)
            && dir.metadata().ok()?.uid() == uid
            && is_same_file(dir.join("ns/pid"), "/proc/self/ns/pid")
            && (!is_root() || is_same_file(dir.join("root"), "/"));
        is_daemon.then(|| arguments.map(|text| Word { text: text.into(), source: None }).collect())
    })
}
