//! enroot's hook. enroot calls no OCI runtime, so this describes the container as a bundle would,
//! and carries out the same plan through enroot's mount and environment files.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use anyhow::{Context, Result, ensure};
use gpushim_cdi::bundle::{Env, MAX_CONFIG_BYTES, View, view};
use gpushim_cdi::{ContainerEdits, files};
use gpushim_config::Config;
use nix::libc;

use super::driver;
use crate::container::Container;
use crate::plan::{Decision, Plan};
use crate::request::{Request, is_vendor_variable};
use crate::resolve;
use crate::rootfs::Root;

pub const FLAG: &str = "--gpushim-enroot";

#[inline(never)]
pub fn run() -> Result<Vec<Decision>> {
    let path_in = |name: &str| {
        env::var_os(name)
            .map(PathBuf::from)
            .with_context(|| format!("{name} is not set; only enroot runs this"))
    };
    let (root, mounts, environ) =
        (path_in("ENROOT_ROOTFS")?, path_in("ENROOT_MOUNTS")?, path_in("ENROOT_ENVIRON")?);
    let container = describe(&root, &environ)?;
    let config = match Config::load() {
        Err(_) if Request::read(&container, &Config::default())?.is_none() => return Ok(Vec::new()),
        config => config?,
    };
    // Beside enroot's own files, in a tmpfs that goes with the container.
    let folder = mounts.with_extension("gpushim");
    // The system and the user may both have installed the hook.
    let plan = if folder.exists() { None } else { resolve(&container, &config)? };
    let Some(plan) = plan else { return Ok(Vec::new()) };
    if plan.changes_nothing() {
        return Ok(plan.decisions);
    }
    check_expressible(&plan)?;

    fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let lines = fstab(&plan, &container, &folder)?;
    append(&mounts, &lines)?;
    if !plan.unset.is_empty() {
        let text = fs::read(&environ)?;
        let is_kept = |line: &&[u8]| {
            !plan.unset.iter().any(|name| line.starts_with(format!("{name}=").as_bytes()))
        };
        fs::write(
            &environ,
            text.split_inclusive(|byte| *byte == b'\n')
                .filter(is_kept)
                .collect::<Vec<_>>()
                .concat(),
        )?;
    }
    append(
        &environ,
        plan.edits.env.iter().map(|entry| format!("{entry}\n")).collect::<String>().as_bytes(),
    )?;
    if let Some((bytes, pid)) = plan.memlock.zip(container.caller_env.get("ENROOT_PID")) {
        raise_memlock(pid.parse()?, bytes).context("cannot raise the memlock limit")?;
    }
    Ok(plan.decisions)
}

fn describe(root: &Path, environ: &Path) -> Result<Container> {
    let text = files::read(environ, MAX_CONFIG_BYTES)
        .with_context(|| format!("cannot read {}", environ.display()))?;
    let mut container = Container::new(View::default(), root)?;
    let Container { bundle, caller_env, .. } = &mut container;
    bundle.process.env = Env(String::from_utf8_lossy(&text).lines().map(String::from).collect());
    // As in enroot's own hooks, the caller's value beats the image's.
    let callers = caller_env.0.iter().filter(|entry| is_vendor_variable(Env::split(entry).0));
    bundle.process.env.0.extend(callers.cloned());
    // Nothing is held back from an enroot container that its user has outside.
    bundle.process.capabilities.bounding.push("CAP_SYS_ADMIN".into());

    let is_on = |name: &str| {
        caller_env.get(name).is_some_and(|value| !["", "n", "no", "false", "0"].contains(&value))
    };
    let own_ipc = is_on("ENROOT_UNSHARE_IPC");
    let mount = |path: &str, private: bool| view::Mount {
        destination: path.into(),
        source: path.into(),
        kind: if private { "tmpfs" } else { "bind" }.into(),
        options: Vec::new(),
    };
    bundle.mounts = mounted_below(root);
    bundle.mounts.extend([
        mount("/dev", own_ipc || is_on("ENROOT_RESTRICT_DEV")),
        mount("/dev/shm", own_ipc),
    ]);
    (container.root, container.under_enroot) = (root.into(), true);
    Ok(container)
}

/// What enroot and the hooks before ours have mounted, which may be a driver.
fn mounted_below(root: &Path) -> Vec<view::Mount> {
    let (table, root) = (fs::read("/proc/self/mountinfo").unwrap_or_default(), escape(root));
    let lines = table
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    let inside = lines.filter_map(|point| str::from_utf8(point.strip_prefix(&*root)?).ok());
    let mount = |path: &str| view::Mount { destination: path.into(), ..view::Mount::default() };
    inside.filter(|path| path.starts_with('/')).map(mount).collect()
}

fn check_expressible(plan: &Plan) -> Result<()> {
    let ContainerEdits { hooks, net_devices, intel_rdt, env, .. } = &plan.edits;
    ensure!(
        hooks.is_empty() && net_devices.is_empty() && intel_rdt.is_none(),
        "a CDI device has hooks, netDevices or intelRdt, which enroot cannot carry out; name GPUs by \
         index or UUID instead"
    );
    ensure!(
        !env.iter().any(|entry| entry.contains('\n')),
        "enroot cannot set a variable with a line break in it"
    );
    Ok(())
}

fn fstab(plan: &Plan, container: &Container, folder: &Path) -> Result<Vec<u8>> {
    const FILE: &str = "bind,ro,nosuid,nodev,private";
    let mut lines = Vec::new();
    let mut add = |source: &Path, target: &Path, kind: &str, options: &str| {
        let fields = [source, target, kind.as_ref(), options.as_ref()].map(escape);
        lines.extend(fields.join(&b' '));
        lines.push(b'\n');
    };
    for node in plan.edits.device_nodes.iter().filter(|node| !container.can_open(node)) {
        add(node.on_host(), &node.path, "none", "x-create=file,bind,rw,nosuid,noexec,private");
    }
    for mount in &plan.edits.mounts {
        let kind = mount.fs_type.as_deref().filter(|kind| *kind != "bind");
        let create = if kind.is_some() || mount.host_path.is_dir() { "dir" } else { "file" };
        let options = format!("x-create={create},{}", mount.options.join(","));
        add(&mount.host_path, &mount.container_path, kind.unwrap_or("none"), &options);
    }
    if let Some(mount) = &plan.driver {
        let image = Root::open(&container.root)
            .with_context(|| format!("cannot open {}", container.root.display()))?;
        ensure!(
            image.find_direct(&mount.dir).err().is_none_or(|error| error == nix::Error::ENOENT),
            "{} must not be a link in the image",
            mount.dir.display()
        );
        let driver::Mounts { files, covers } =
            driver::prepare(&image, folder, mount.read()?, |_, _| Ok(()))?;
        add(folder, &mount.dir, "none", &format!("x-create=dir,{FILE}"));
        for (source, inner) in &files {
            add(source, &mount.dir.join(inner), "none", FILE);
        }
        for cover in covers {
            let bound = files.iter().find(|(_, inner)| *inner == cover.inner);
            add(
                &bound.map_or(folder.join(cover.inner), |(source, _)| source.clone()),
                &cover.path,
                "none",
                FILE,
            );
        }
    }
    Ok(lines)
}

/// As fstab and the kernel's mount table spell a path.
fn escape(path: &Path) -> Vec<u8> {
    let spell = |byte: &u8| match byte {
        b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
        _ => vec![*byte],
    };
    path.as_os_str().as_bytes().iter().flat_map(spell).collect()
}

fn append(path: &Path, lines: &[u8]) -> Result<()> {
    let mut file = OpenOptions::new().append(true).create(true).open(path)?;
    // The last line that is there may lack its end.
    file.write_all(&[b"\n", lines].concat())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// `pid` is the process that will become the container's first.
fn raise_memlock(pid: libc::pid_t, bytes: u64) -> nix::Result<()> {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the call reads one `rlimit`, and writes nothing.
    nix::Error::result(unsafe { libc::prlimit(pid, libc::RLIMIT_MEMLOCK, &limit, ptr::null_mut()) })
        .map(drop)
}
