//! The container that is being created, and who is creating it.

mod devices;
pub mod pod;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_cdi::bundle::{Bundle, Env, MAX_CONFIG_BYTES, View};
use gpushim_cdi::files;

use self::devices::Devices;
use crate::hook::toolkit;
use crate::sys::in_user_namespace;

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub bundle: View,
    /// The bundle's folder.
    pub dir: PathBuf,
    /// The root filesystem, as an absolute path on the host.
    pub root: PathBuf,
    /// The environment that we were started with. Unlike the bundle's, none of it is the image's.
    pub caller_env: Env,
    /// Its user and group IDs are not the host's.
    pub remapped: bool,
    /// enroot starts it, with no OCI runtime, and `bundle` only describes it.
    pub under_enroot: bool,
    devices: OnceCell<Devices>,
}

impl Container {
    pub fn new(bundle: View, bundle_dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(bundle_dir)?;
        let root = dir.join(&bundle.root.path);
        let remapped = bundle.namespace("user").is_some() || in_user_namespace();
        Ok(Self { bundle, dir, root, caller_env: caller_env(), remapped, ..Self::default() })
    }

    pub fn open(bundle_dir: &Path) -> Result<Self> {
        let path = bundle_dir.join("config.json");
        Ok(Self::parse(bundle_dir, &path, read(&path)?)?.0)
    }

    /// `bytes` is the content of the configuration at `path`.
    pub(crate) fn parse(bundle_dir: &Path, path: &Path, bytes: Vec<u8>) -> Result<(Self, Bundle)> {
        let mut view = View::parse(&bytes).with_context(|| cannot_read(path))?;
        let bundle = Bundle::new(path, bytes, &mut view).with_context(|| cannot_read(path))?;
        Ok((Self::new(view, bundle_dir)?, bundle))
    }

    /// Under Pyxis every task of a step joins the container that was built for the first.
    pub fn is_shared_by_tasks(&self) -> bool {
        self.under_enroot && self.caller_env.get("PYXIS_VERSION").is_some()
    }

    pub fn calls_toolkit_hook(&self) -> bool {
        self.bundle.hooks.prestart.iter().any(|hook| toolkit::is_hook(&hook.path))
    }

    pub fn has_private_dev(&self) -> bool {
        self.bundle.mount_at("/dev").is_some_and(|dev| dev.is_new_tmpfs())
    }

    /// What NVIDIA's toolkit calls privileged.
    pub fn is_admin(&self) -> bool {
        self.bundle.process.capabilities.bounding.iter().any(|name| name == "CAP_SYS_ADMIN")
    }
}

fn caller_env() -> Env {
    let entry = |(name, value): (OsString, OsString)| {
        let bytes = [name.as_encoded_bytes(), value.as_encoded_bytes()].join(&b'=');
        String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
    };
    Env(std::env::vars_os().map(entry).collect())
}

pub(crate) fn read(config_json: &Path) -> Result<Vec<u8>> {
    files::read(config_json, MAX_CONFIG_BYTES).with_context(|| cannot_read(config_json))
}

fn cannot_read(config_json: &Path) -> String {
    format!("cannot read the bundle's {}", config_json.display())
}
