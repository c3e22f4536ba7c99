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
