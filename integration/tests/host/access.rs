//! A container can open its device nodes, and goes on being able to.

use std::process::Command;

use gpushim_integration::docker::IMAGE;
use gpushim_integration::host::VIDEO_GROUP;
use gpushim_integration::podman::{self, podman};

use crate::support::*;

const RDMA_GROUP: u32 = 115;

/// Does what the module's `NVreg_DeviceFile` options and a site's udev rules can do.
fn restrict_to_groups() -> Result<()> {
    let script = format!(
        "chgrp {VIDEO_GROUP} /dev/nvidia*; chgrp {RDMA_GROUP} /dev/infiniband/*; \
         chmod 660 /dev/nvidia* /dev/infiniband/*"
    );
    command("sh -c").arg(script).succeed().map(drop)
}

/// Runs `probe` from an entrypoint that starts as root, and then becomes a member of `groups`.
fn probe_as_member(request: &str, groups: &str) -> Result<Report> {
    let image = image::small()?;
    image::add_program(&image, &on_path("setpriv").context("no setpriv")?, "usr/bin/setpriv")?;
    let bundle = Bundle::new(&image)?;
    match request.split_once("cdi=") {
        Some((_, name)) => bundle.annotate("cdi.k8s.io/a", name)?,
        None => bundle.ask(request)?,
    };
    let drop = format!("/usr/bin/setpriv --reuid 1000 --regid 1000 --groups {groups}");
    bundle.script(&format!("{drop} probe"))?.probe()
}

#[test]
fn an_entrypoint_that_drops_to_a_member_of_the_nodes_group_opens_them() {
    on_host(Pairs4, || {
        restrict_to_groups()?;
        let groups = format!("{VIDEO_GROUP},{RDMA_GROUP}");
        let report = probe_as_member("gpus=0 peers=nvlink rdma=nearest", &groups)?;
        assert_eq!(report.denied, [""; 0]);
        assert_eq!((report.rdma_nodes().len(), report.cuda), (2, uuids(Pairs4, &[0])));
        assert_eq!(probe_as_member("gpus=0", "7")?.open, [""; 0]);

        let nodes =
            ["nvidia1", "nvidiactl", "nvidia-uvm"].map(|n| json!({ "path": format!("/dev/{n}") }));
        let device = json!({ "name": "0", "containerEdits": { "deviceNodes": nodes } });
        let spec = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device] });
        write("/etc/cdi/nvidia.json", spec.to_string())?;
        assert_eq!(probe_as_member("cdi=nvidia.com/gpu=0", &groups)?.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

#[test]
fn a_stale_device_node_keeps_its_group_and_mode_when_it_is_repaired() {
    on_host(Pairs4, || {
        restrict_to_groups()?;
        driver::list_majors(Some(127))?;
        let stat = "stat -c %t,%a,%g /dev/nvidia-uvm";
        let expected = format!("7f,660,{VIDEO_GROUP}\n");
        assert_eq!(asking("gpus=0")?.script(stat)?.run()?, expected);
        assert_eq!(run(stat)?, expected);
        Ok(())
    });
}

/// Returns a command of rootless Podman, for a user who is in the video group.
fn member(user: &User, words: &str) -> Command {
    let groupless = podman(Some(user), &format!("--runtime /usr/local/bin/gpushim {words}"));
    let groups = format!("--groups={VIDEO_GROUP}");
    let args =
        groupless.get_args().map(|arg| if arg == "--clear-groups" { groups.as_ref() } else { arg });
    let env = groupless.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let mut member = Command::new(groupless.get_program());
    member.args(args).envs(env).current_dir(&user.home);
    member
}

#[test]
fn rootless_podman_is_told_when_it_loses_the_nodes_group_and_keeps_it_under_crun() {
    on_host(Pairs4, || {
        let user = User::add()?;
        podman::install(&image::small()?, Some(&user))?;
        run("gpushimctl discover")?;
        // Podman shows what a runtime writes only in the container's log.
        let start = |flags: &str| {
            let words =
                "run --replace --name job --log-driver k8s-file --annotation gpushim/gpus=0";
            let report: Report =
                member(&user, &format!("{words} {flags} {IMAGE} probe")).succeed()?.parse()?;
            let (_, stderr) = report_and_stderr(&mut member(&user, "logs job"))?;
            anyhow::Ok((report.cuda == uuids(Pairs4, &[0]), stderr))
        };
        let (computes, stderr) = start("")?;
        assert!(computes && !stderr.contains("gpushim"), "{stderr}");

        restrict_to_groups()?;
        let (computes, stderr) = start("")?;
        assert!(!computes && stderr.contains("use rootless Podman's --group-add"), "{stderr}");
        let (computes, stderr) = start("--group-add keep-groups")?;
        assert!(!computes && stderr.contains("runc ignores it; put crun first"), "{stderr}");
        configure("runtimes = ['crun', 'runc']")?;
        let (computes, stderr) = start("--group-add keep-groups")?;
        assert!(computes && !stderr.contains("gpushim"), "{stderr}");
        Ok(())
    });
}

/// runc tells systemd of a device only if this link leads to it.
fn char_link(numbers: &str) -> String {
    let target = Path::new("/dev/char").join(numbers).canonicalize();
    target.map(|path| path.display().to_string()).unwrap_or_default()
}

#[test]
fn systemd_can_find_a_gpu_that_the_engine_gave_under_any_path() {
    on_host(Pairs4, || {
        let create = format!("{} --systemd-cgroup create", shim_for("true")?);
        let bundle = asking("peers=nvlink")?;
        for node in ["/dev/nvidia1", "/dev/nvidia3", "/dev/nvidiactl"] {
            add_device(&bundle, node, true)?;
        }
        bundle.edit(|config| config["linux"]["devices"][1]["path"] = "/dev/nvidia2".into())?;
        link("/run/nvidia/driver/dev/nvidia0", "/dev/char/195:0")?;
        bundle.command(&create).succeed()?;
        for minor in 0..4 {
            assert_eq!(char_link(&format!("195:{minor}")), format!("/dev/nvidia{minor}"));
        }
        assert_eq!(char_link("195:255"), "/dev/nvidiactl");

        fs::remove_dir_all("/dev/char")?;
        let no_gpu = asking("")?;
        add_device(&no_gpu, "/dev/infiniband/rdma_cm", true)?;
        no_gpu.command(&create).succeed()?;
        assert!(!Path::new("/dev/char").exists());

        // An engine that reads a generated spec never calls gpushim.
        fs::create_dir_all("/run/systemd/system")?;
        run("gpushimctl discover")?;
        assert_eq!(char_link("195:2"), "/dev/nvidia2");
        Ok(())
    });
}

/// Starts systemd with no services. Only as a user's manager can it run without being process 1. Its
/// socket is then put where runc looks for that of the system's manager.
fn start_systemd() -> Result<()> {
    host::add_packages("systemd")?;
    fs::create_dir_all("/run/systemd/system")?;
    write("/run/units/default.target", "[Unit]\nDefaultDependencies=no\n")?;
    let mut systemd = command(
        "env -i HOME=/run XDG_RUNTIME_DIR=/run SYSTEMD_UNIT_PATH=/run/units \
         SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
         /lib/systemd/systemd --user",
    );
    start_daemon(&mut systemd, || Path::new("/run/systemd/private").exists()).map(drop)
}

#[test]
fn a_gpu_from_the_engine_stays_the_own_gpu_after_an_update_under_systemd() {
    on_host(Pairs4, || {
        start_systemd()?;
        let after_update = |runtime: &str| {
            let bundle = asking("peers=nvlink")?;
            add_device(&bundle, "/dev/nvidia1", true)?;
            let scope = format!("system.slice:test:{}", bundle.id);
            bundle.edit(|config| config["linux"]["cgroupsPath"] = scope.into())?;
            bundle.script("sleep 600")?.start(&format!("{runtime} --systemd-cgroup"))?;
            run(&format!("{runtime} --systemd-cgroup update --pids-limit 100 {}", bundle.id))?;
            anyhow::Ok(run(&format!("{runtime} exec {} probe", bundle.id))?.parse::<Report>()?.cuda)
        };
        assert_eq!(after_update("gpushim")?, uuids(Pairs4, &[0]));

        // Without gpushim's link the program lands on the peer, so the update does reach the cgroup.
        let unlink = "#!/bin/sh\nrm -f /dev/char/195:1; exec runc \"$@\"";
        write_program("/usr/local/bin/unlinked", unlink)?;
        assert_eq!(after_update(&shim_for("unlinked")?)?, uuids(Pairs4, &[1]));
        Ok(())
    });
}

#[test]
fn an_images_all_gives_way_to_the_device_flag_of_rootless_podman() {
    on_host(Pairs4, || {
        let user = User::add()?;
        podman::install(&image::small()?, Some(&user))?;
        run("gpushimctl discover")?;
        for (all, more) in [("all", ""), ("nvidia.com/gpu=all", "--device /dev/nvidiactl")] {
            let flags = format!("--device /dev/nvidia3 {more} --env NVIDIA_VISIBLE_DEVICES={all}");
            let mut start = member(&user, &format!("run --rm {flags} {IMAGE} probe"));
            let report: Report = start.succeed()?.parse()?;
            assert_eq!((report.gpu_minors(), report.cuda), (vec![3], uuids(Pairs4, &[2])), "{all}");
        }
        Ok(())
    });
}
