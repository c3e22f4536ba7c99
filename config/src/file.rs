//! `config.toml`.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use toml::de::DeTable;

use crate::{Glob, Network, Permission, Rdma};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The file that this was read from, for messages.
    #[serde(skip)]
    pub path: PathBuf,
    pub runtimes: Vec<PathBuf>,
    pub cdi_dirs: Vec<PathBuf>,
    pub cni_dirs: Vec<PathBuf>,
    pub driver_root: PathBuf,
    pub defaults: Defaults,
    pub mps: MpsDaemon,
    pub rdma: RdmaOffer,
    #[serde(rename = "network")]
    pub networks: Vec<Network>,
    pub kubernetes: Kubernetes,
}

/// What a container with a GPU gets without asking.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub rdma: Rdma,
}

/// Where the host's MPS control daemon is.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MpsDaemon {
    pub pipe_dir: PathBuf,
    pub shm_dir: PathBuf,
}

impl Default for MpsDaemon {
    fn default() -> Self {
        Self { pipe_dir: "/tmp/nvidia-mps".into(), shm_dir: "/dev/shm".into() }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RdmaOffer {
    pub devices: Vec<Glob>,
    /// NCCL's description of a PCI tree that the hypervisor hides.
    pub topology: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub kubelet_dir: PathBuf,
    pub system_namespaces: Vec<Glob>,
    #[serde(rename = "grant")]
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub namespaces: Vec<Glob>,
    pub allow: Vec<Permission>,
}

impl Default for Config {
    fn default() -> Self {
        let paths = |paths: &[&str]| paths.iter().map(PathBuf::from).collect();
        Self {
            path: Self::DEFAULT_PATH.into(),
            runtimes: paths(&["runc", "crun", "youki"]),
            cdi_dirs: paths(&["/etc/cdi", "/var/run/cdi"]),
            cni_dirs: paths(&["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"]),
            driver_root: "/".into(),
            defaults: Defaults::default(),
            mps: MpsDaemon::default(),
            rdma: RdmaOffer::default(),
            networks: Vec::new(),
            kubernetes: Kubernetes::default(),
        }
    }
}

impl Default for RdmaOffer {
    fn default() -> Self {
        Self { devices: vec![Glob::new("*")], topology: None }
    }
}

impl RdmaOffer {
    pub fn includes(&self, device: &str) -> bool {
        self.devices.iter().any(|glob| glob.matches_ignoring_case(device))
    }
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            kubelet_dir: "/var/lib/kubelet".into(),
            system_namespaces: ["kube-system", "nvidia-device-plugin"].map(Glob::new).into(),
            grants: Vec::new(),
        }
    }
}

impl Kubernetes {
    pub fn grants_of(&self, namespace: &str) -> Vec<Permission> {
        let includes =
            |globs: &[Glob]| globs.iter().any(|glob| glob.matches_ignoring_case(namespace));
        let granted = self.grants.iter().filter(|grant| includes(&grant.namespaces));
        let system = includes(&self.system_namespaces).then_some(Permission::Gpus);
        granted.flat_map(|grant| grant.allow.iter().copied()).chain(system).collect()
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    const MAX_BYTES: u64 = 1 << 20;
    let mut bytes = Vec::with_capacity(2048);
    match File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        true => Err(io::Error::other("it is over the limit of 1 MiB")),
        false => Ok(bytes),
    }
}

impl Config {
    const DEFAULT_PATH: &str = "/etc/gpushim/config.toml";

    fn locate() -> PathBuf {
        let named = env::var_os("GPUSHIM_CONFIG").filter(|path| !path.is_empty());
        named.map_or_else(|| Self::DEFAULT_PATH.into(), PathBuf::from)
    }

    pub fn load() -> Result<Self> {
        let path = Self::locate();
        let config = match read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => {
                bytes.map_err(Into::into).and_then(|bytes| Self::parse(str::from_utf8(&bytes)?))
            }
        };
        let config = config.with_context(|| path.display().to_string())?;
        Ok(Self { path, ..config })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message().trim())
        })?;
        config.validate()?;
        Ok(config)
    }

    /// The defaults, with whatever `runtimes` can still be read from a broken file: a container
    /// can only be stopped by the runtime that started it.
    pub fn salvage() -> Self {
        let path = Self::locate();
        let bytes = read(&path).unwrap_or_default();
        Self { path, ..Self::salvage_from(&String::from_utf8_lossy(&bytes)) }
    }

    pub fn salvage_from(text: &str) -> Self {
        let (table, _errors) = DeTable::parse_recoverable(text);
        let listed = table.get_ref().get("runtimes").and_then(|value| value.get_ref().as_array());
        let runtimes = listed.into_iter().flatten().filter_map(|name| name.get_ref().as_str());
        let config = Self { runtimes: runtimes.map(PathBuf::from).collect(), ..Self::default() };
        if config.validate().is_ok() { config } else { Self::default() }
    }

    /// The entry that offers `interface`, if one does.
    pub fn network_for(&self, interface: &str) -> Option<&Network> {
        self.networks.iter().find(|listed| listed.interface.matches(interface))
    }

    /// Engines start us in the bundle's folder, where a relative path must never be looked up.
    fn validate(&self) -> Result<()> {
        ensure!(!self.runtimes.is_empty(), "runtimes is empty; list one, such as \"runc\"");
        for runtime in &self.runtimes {
            ensure!(
                runtime.is_absolute() || runtime.parent() == Some(Path::new("")),
                "runtimes: {runtime:?} must be a plain name or an absolute path"
            );
        }
        let folders = [
            ("cdi_dirs", self.cdi_dirs.as_slice()),
            ("cni_dirs", &self.cni_dirs),
            ("driver_root", std::slice::from_ref(&self.driver_root)),
            ("pipe_dir", std::slice::from_ref(&self.mps.pipe_dir)),
            ("shm_dir", std::slice::from_ref(&self.mps.shm_dir)),
            ("topology", self.rdma.topology.as_slice()),
            ("kubelet_dir", std::slice::from_ref(&self.kubernetes.kubelet_dir)),
        ];
        for (key, paths) in folders {
            for path in paths {
                ensure!(path.is_absolute(), "{key}: {path:?} must be an absolute path");
            }
        }
        Ok(())
    }
}
