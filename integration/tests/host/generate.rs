//! The CDI specs that `gpushimctl generate` writes.

use gpushim_integration::docker::IMAGE;
use gpushim_integration::podman::{self, podman};

use crate::support::*;

fn podman_probe(options: &str) -> Result<Report> {
    podman(None, &format!("run --rm {options} {IMAGE} probe")).succeed()?.parse()
}

#[test]
fn podman_runs_the_generated_specs_with_plain_runc() {
    on_host(Mig4, || {
        podman::install(&image::small()?, None)?;
        run("gpushimctl generate")?;
        run("gpushimctl generate --kind nvidia.com/gpu")?;
        let version = |name| {
            anyhow::Ok(
                serde_json::from_slice::<Value>(&fs::read(format!(
                    "/var/run/cdi/gpushim-{name}.json"
                ))?)?["cdiVersion"]
                    .take(),
            )
        };
        assert_eq!([version("nvidia.com-gpu")?, version("gpushim.io-rdma")?], ["0.5.0", "0.3.0"]);

        let report =
            podman_probe("--user 1000 --device nvidia.com/gpu=2 --device gpushim.io/rdma=mlx5_1")?;
        assert_eq!(
            (&report.cuda, report.rdma_nodes()),
            (&uuids(Mig4, &[2]), vec!["rdma_cm", "uverbs0"])
        );
        assert_eq!(
            podman_probe("--device gpushim.io/gpu=1:2")?.cuda.map(|gpus| gpus.len()),
            Some(1)
        );
        assert_eq!(
            podman_probe("--device gpushim.io/gpu=all")?.cuda.map(|gpus| gpus.len()),
            Some(6)
        );
        assert_has(
            &podman(None, &format!("run --rm --device nvidia.com/gpu=0 {IMAGE} nvidia-smi"))
                .succeed()?,
            "GPU 0",
        );
        fs::rename("/var/run/cdi/gpushim-nvidia.com-gpu.json", "/var/run/cdi/nvidia.json")?;
        assert_has(
            &command("gpushimctl generate --kind nvidia.com/gpu").fail()?,
            "nvidia.json already defines nvidia.com/gpu",
        );
        assert_has(
            &command("gpushimctl generate --kind amd.com/gpu").fail()?,
            "no GPU for the kind",
        );
        assert_has(&command("gpushimctl generate --kind gpu").fail()?, "vendor.com/class");
        Ok(())
    });
}

#[test]
fn our_own_spec_never_makes_the_runtime_stale() {
    on_host(Pairs4, || {
        run("gpushimctl generate --kind nvidia.com/gpu")?;
        driver::install_files(&Pairs4.machine(), "580.65.06", Path::new("/"))?;
        driver::load_module(&Pairs4.machine(), "580.65.06", 0x7b)?;
        assert_eq!(
            asking("")?.annotate("cdi.k8s.io/a", "nvidia.com/gpu=1")?.probe()?.cuda_driver,
            Some(580)
        );
        Ok(())
    });
}

#[test]
fn amds_spec_needs_no_hook() {
    on_host(Amd4, || {
        podman::install(&image::small()?, None)?;
        run("gpushimctl generate --kind amd.com/gpu --output /etc/cdi")?;
        let report = podman_probe("--user 1000 --device amd.com/gpu=1")?;
        assert_eq!(report.drm, ["/dev/dri/card0", "/dev/dri/renderD128", "/dev/kfd"]);
        Ok(())
    });
}

#[test]
fn the_hook_puts_the_driver_where_the_runtime_would() {
    on_host(Pairs4, || {
        let root = image::small()?;
        write(root.join("opt/lib/libcuda.so.1"), "")?;
        podman::install(&root, None)?;
        run("gpushimctl generate")?;
        let start = |options: &str, program: &str| {
            podman(None, &format!("run --rm --device gpushim.io/gpu=0 {options} {program}"))
                .succeed()
        };
        // A sandbox in the container would replace /dev.
        let listing = start(IMAGE, "ldconfig -p")?;
        assert_has(&listing, "=> /usr/lib/gpushim/lib/libcuda.so.1");
        assert!(!listing.contains("/dev/"), "{listing}");
        let report = podman_probe("--device gpushim.io/gpu=0 --env LD_LIBRARY_PATH=/opt/lib")?;
        assert_eq!(report.cuda_driver, Some(570));

        // Podman itself makes some mount points in a directory that it is given.
        let options = format!("--read-only --rootfs {}", root.display());
        podman(None, &format!("run --rm {options} true")).succeed()?;
        let before = tree(&root)?;
        assert_eq!(start(&options, "probe")?.parse::<Report>()?.cuda_driver, Some(570));
        assert_eq!(tree(&root)?, before);
        Ok(())
    });
}

/// Returns the command that `doctor` advises for a stale spec, if it finds one for this `reason`.
fn advice(reason: &str) -> Result<Option<String>> {
    let report = String::from_utf8(command("gpushimctl doctor").output()?.stdout)?;
    let Some((_, finding)) = report.split_once("is stale") else { return Ok(None) };
    assert_has(&finding.split_whitespace().collect::<Vec<_>>().join(" "), reason);
    Ok(finding.lines().find_map(|line| Some(line.split_once("sudo ")?.1.into())))
}

#[test]
fn a_spec_outlasts_a_package_upgrade_and_is_stale_after_the_reload() {
    on_host(Pairs4, || {
        podman::install(&image::small()?, None)?;
        let machine = Pairs4.machine();
        let kinds = ["gpushim.io/gpu", "nvidia.com/gpu"];
        run("gpushimctl generate")?;
        run("gpushimctl generate --no-hooks --kind nvidia.com/gpu")?;
        let versions = || -> Result<Vec<_>> {
            kinds
                .iter()
                .map(|kind| Ok(podman_probe(&format!("--device {kind}=0"))?.cuda_driver))
                .collect()
        };

        driver::install_files(&machine, "580.65.06", Path::new("/"))?;
        fs::remove_file(driver::library_dir(Path::new("/")).join("libcuda.so.570.124.06"))?;
        assert_eq!(versions()?, [Some(570); 2]);
        assert_eq!(advice("")?, None);

        driver::load_module(&machine, "580.65.06", driver::UVM_MAJOR)?;
        assert_has(
            &podman(None, &format!("run --rm --device gpushim.io/gpu=0 {IMAGE} true")).fail()?,
            "for driver 570.124.06, but 580.65.06 is loaded; run `gpushimctl generate` again",
        );
        for flags in ["--kind gpushim.io/gpu", "--no-hooks --kind nvidia.com/gpu"] {
            let fix = advice("a driver other than 580.65.06")?.context("no spec is stale")?;
            assert_has(&fix, &format!("generate {flags}"));
            run(&fix)?;
        }
        assert_eq!(advice("")?, None);
        assert_eq!(versions()?, [Some(580); 2]);
        Ok(())
    });
}

#[test]
fn doctor_names_the_socket_of_a_daemon_that_has_stopped() {
    on_host(Pairs4, || {
        const SOCKET: &str = "/run/nvidia-persistenced/socket";
        fs::create_dir("/run/nvidia-persistenced")?;
        let _daemon = std::os::unix::net::UnixListener::bind(SOCKET)?;
        run("gpushimctl generate")?;
        fs::remove_file(SOCKET)?;
        run(&advice(&format!("{SOCKET} is missing"))?.context("no spec is stale")?)?;
        assert_eq!(advice("")?, None);
        Ok(())
    });
}

#[test]
fn the_runtime_ignores_a_renamed_spec_without_hooks() {
    on_host(Pairs4, || {
        run("gpushimctl generate --no-hooks --kind nvidia.com/gpu")?;
        fs::rename("/var/run/cdi/gpushim-nvidia.com-gpu.json", "/var/run/cdi/nvidia.json")?;
        let report = asking("")?.annotate("cdi.k8s.io/a", "nvidia.com/gpu=1")?.probe()?;
        assert_eq!((report.var("LD_LIBRARY_PATH"), &report.cuda), (None, &uuids(Pairs4, &[1])));
        Ok(())
    });
}
