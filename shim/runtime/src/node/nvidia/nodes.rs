//! NVIDIA's device nodes. The kernel makes none of them: they appear when some program first needs
//! them, and keep their old major when the module is loaded again with a new one.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpushim_cdi::{DeviceNode, files};
use gpushim_config::Config;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use super::PROC;
use crate::node::gpu::Mig;
use crate::node::live_node;
use crate::sys::{attribute, programs_in};
use crate::{state, subprocess};

pub struct Nodes {
    /// Where they are on the host.
    pub dir: PathBuf,
    driver_root: PathBuf,
    /// `/proc/devices`, which is read again after a module may have been loaded.
    majors: RefCell<Option<String>>,
}

struct Wanted<'a> {
    name: &'a str,
    /// Its driver's name in `/proc/devices`.
    driver: &'a str,
    minor: u32,
    mode: u32,
    /// The arguments with which `nvidia-modprobe`, which is setuid root, makes it.
    modprobe: &'a [&'a str],
}

impl Nodes {
    pub fn new(config: &Config) -> Self {
        let own = config.driver_root.join("dev");
        let is_used = own.as_os_str() == "/dev" || own.join("nvidiactl").exists();
        let dir = if is_used { own } else { "/dev".into() };
        Self { dir, driver_root: config.driver_root.clone(), majors: RefCell::default() }
    }

    pub fn control(&self) -> Result<Vec<DeviceNode>> {
        let uvm = |name, minor| {
            self.get(&Wanted {
                name,
                driver: "nvidia-uvm",
                minor,
                mode: 0o666,
                modprobe: &["-u", "-c0"],
            })
        };
        let mut nodes = vec![live_node(&self.dir, "nvidiactl")?, uvm("nvidia-uvm", 0)?];
        nodes.extend(uvm("nvidia-uvm-tools", 1));
        nodes.extend(live_node(&self.dir, "nvidia-modeset"));
        Ok(nodes)
    }

    /// A headless host may load the module only when a program first needs it.
    pub(crate) fn load_driver(&self) {
        self.run("nvidia-modprobe", &[]);
    }

    /// Vulkan needs the node, and a container may not make it. A compute-only driver has none.
    pub(super) fn offer_modeset(&self) {
        if !self.dir.join("nvidia-modeset").exists() {
            self.run("nvidia-modprobe", &["-m"]);
        }
    }

    pub(super) fn of_mig_device(&self, gpu_minor: u32, mig: &Mig) -> Result<Vec<DeviceNode>> {
        let instance = format!("gpu{gpu_minor}/mig/gi{}", mig.gpu_instance);
        let paths =
            [format!("{instance}/access"), format!("{instance}/ci{}/access", mig.compute_instance)];
        paths
            .iter()
            .zip(mig.caps)
            .map(|(path, minor)| self.capability(path, minor, 0o444))
            .collect()
    }

    /// The node of the capability at `path` in the driver's `capabilities` folder.
    pub(super) fn capability(&self, path: &str, minor: u32, mode: u32) -> Result<DeviceNode> {
        self.get(&Wanted {
            name: &format!("nvidia-caps/nvidia-cap{minor}"),
            driver: "nvidia-caps",
            minor,
            mode,
            modprobe: &["-f", &format!("{PROC}/capabilities/{path}")],
        })
    }

    /// A node that is not ours to make, with its major put right if it is there.
    pub(super) fn existing(&self, name: &str, driver: &str) -> Result<DeviceNode> {
        let node = live_node(&self.dir, name)?;
        let (minor, mode) = (node.minor.try_into()?, node.file_mode.unwrap_or(0o600));
        self.get(&Wanted { name, driver, minor, mode, modprobe: &[] })
    }

    fn get(&self, wanted: &Wanted) -> Result<DeviceNode> {
        let mended = |_| self.make(wanted).and_then(|()| self.check(wanted));
        let after = |program: &str, args: &[&str]| {
            self.run(program, args);
            self.check(wanted).or_else(mended)
        };
        let found = self.check(wanted).or_else(mended);
        if wanted.modprobe.is_empty() || found.is_ok() {
            return found;
        }
        let made = after("nvidia-modprobe", wanted.modprobe);
        let made = made.or_else(|_| after("modprobe", &[wanted.driver]));
        made.or_else(|_| self.check(wanted)).with_context(|| {
            format!("CUDA needs a node that `nvidia-modprobe {}` makes", wanted.modprobe.join(" "))
        })
    }

    fn check(&self, wanted: &Wanted) -> Result<DeviceNode> {
        let node = live_node(&self.dir, wanted.name)?;
        // A sandbox's kernel may list none of NVIDIA's drivers, and then the node is all there is.
        let lists_nvidia =
            || ["nvidia", "nvidia-frontend"].iter().any(|name| self.major(name).is_some());
        let fits =
            self.major(wanted.driver).map_or_else(|| !lists_nvidia(), |major| major == node.major);
        ensure!(
            fits,
            "{} is left from an earlier load of {}",
            node.on_host().display(),
            wanted.driver
        );
        Ok(node)
    }

    fn make(&self, wanted: &Wanted) -> Result<()> {
        let major = self
            .major(wanted.driver)
            .with_context(|| format!("{} is not loaded", wanted.driver))?;
        let path = self.dir.join(wanted.name);
        state::create_dir(path.parent().unwrap_or(&self.dir), 0o755)?;
        let draft = path.with_file_name(files::draft_name());
        mknod(
            &draft,
            SFlag::S_IFCHR,
            Mode::empty(),
            makedev(major.try_into()?, wanted.minor.into()),
        )
        .with_context(|| format!("cannot make {}", path.display()))?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(wanted.mode))?;
        Ok(fs::rename(draft, path)?)
    }

    fn major(&self, driver: &str) -> Option<i64> {
        let mut majors = self.majors.borrow_mut();
        let majors = majors.get_or_insert_with(|| attribute("/proc/devices").unwrap_or_default());
        let mut lines = majors.lines().take_while(|line| !line.starts_with("Block"));
        lines.find_map(|line| line.strip_suffix(driver)?.strip_suffix(' ')?.trim().parse().ok())
    }

    /// Whether it worked shows in the node.
    fn run(&self, program: &str, args: &[&str]) {
        let roots = [&self.driver_root, Path::new("/")];
        let dirs =
            roots.iter().flat_map(|root| ["usr/bin", "usr/sbin", "sbin"].map(|dir| root.join(dir)));
        if let Some(path) = programs_in(dirs, program).next() {
            let mut command = Command::new(path);
            command.args(args).env_clear().current_dir("/");
            let _ = subprocess::run(&mut command, &[], Duration::from_secs(30));
            self.majors.take();
        }
    }
}
