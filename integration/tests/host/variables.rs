//! The variables and the `docker --gpus` flag that users of NVIDIA's toolkit rely on.

use gpushim_integration::docker::{self, IMAGE, docker};

use crate::support::*;

fn with(variable: &str) -> Result<Bundle> {
    let bundle = asking("")?;
    bundle.env("NVIDIA_VISIBLE_DEVICES=0")?.env(variable)?;
    Ok(bundle)
}

#[test]
fn each_companion_variable_adds_its_device_nodes() {
    on_host(Pairs4, || {
        let plain = with("NVIDIA_GDS=disabled")?.probe()?.open;
        let stderr = with("NVIDIA_GDS=enabled")?.command("gpushim run").output()?.stderr;
        assert_has(&String::from_utf8(stderr)?, "NVIDIA_GDS=enabled: this host has no such device");

        for (name, major, minor) in [
            ("nvidia-fs0", 123, 0),
            ("gdrdrv", 124, 0),
            ("nvidia-nvswitchctl", 125, 255),
            ("nvidia-caps-imex-channels/channel0", 126, 0),
            ("nvidia-caps-imex-channels/channel7", 126, 7),
        ] {
            host::char_device(format!("/dev/{name}"), major, minor)?;
        }
        for (variable, nodes) in [
            ("NVIDIA_GDS=enabled", "nvidia-fs0"),
            ("NVIDIA_GDRCOPY= Enabled", "gdrdrv"),
            ("NVIDIA_NVSWITCH=enabled", "nvidia-nvswitchctl"),
            ("NVIDIA_IMEX_CHANNELS=7", "nvidia-caps-imex-channels/channel7"),
            ("NVIDIA_MOFED=enabled", "infiniband/rdma_cm infiniband/uverbs0"),
            ("NVIDIA_MIG_CONFIG_DEVICES=all", "nvidia-caps/nvidia-cap1"),
            ("NVIDIA_MIG_MONITOR_DEVICES=all", "nvidia-caps/nvidia-cap2"),
        ] {
            let bundle = with(variable)?;
            let report = bundle.push("/process/capabilities/bounding", "CAP_SYS_ADMIN")?.probe()?;
            let added = report.open.iter().filter(|node| !plain.contains(node));
            assert_eq!(
                added.map(|node| &node["/dev/".len()..]).collect::<Vec<_>>().join(" "),
                nodes
            );
            assert!(report.interfaces.is_empty());
            assert_eq!(asking("")?.env(variable)?.probe()?.open, [""; 0], "{variable} alone");
        }
        write("/etc/cufile.json", "{}")?;
        assert_eq!(with("NVIDIA_GDS=enabled")?.script("cat /etc/cufile.json")?.run()?, "{}");
        assert_refused(&with("NVIDIA_MIG_CONFIG_DEVICES=all")?, "needs CAP_SYS_ADMIN")?;
        assert_refused(&with("NVIDIA_IMEX_CHANNELS=3")?, "IMEX channel 3")?;
        assert_refused(&with("NVIDIA_GDS=yes")?, "use \"enabled\"")
    });
}

#[test]
fn the_list_may_be_given_as_mounts() {
    on_host(Pairs4, || {
        let bundle = with("NVIDIA_VISIBLE_DEVICES=/var/run/nvidia-container-devices")?;
        assert_refused(&bundle, "no device is mounted there")?;
        add_bind(
            &bundle,
            "/dev/null",
            &format!("/var/run/nvidia-container-devices/{}", Pairs4.machine().gpus[3].uuid),
        )?;
        assert_eq!(bundle.probe()?.cuda, uuids(Pairs4, &[3]));
        Ok(())
    });
}

#[test]
fn docker_gpus_works_with_the_toolkit_gone_or_still_there() {
    on_host(Pairs4, || {
        const HOOK: &str = "/usr/local/bin/nvidia-container-runtime-hook";
        docker::start(&image::small()?)?;
        let run = |options: &str| docker(&format!("run --rm {options} {IMAGE} probe"));
        let cuda = |gpus: &str| {
            anyhow::Ok(
                run(&format!("--runtime gpushim --gpus {gpus}")).succeed()?.parse::<Report>()?.cuda,
            )
        };
        assert_eq!(cuda("all")?, uuids(Pairs4, &[0, 1, 2, 3]));
        assert_eq!(cuda("2")?, uuids(Pairs4, &[0, 1]));
        assert_has(&run("--gpus all").fail()?, "add `--runtime gpushim`");

        write_program(HOOK, "#!/bin/sh\nexit 1")?;
        assert_eq!(cuda("\"device=1,3\"")?, uuids(Pairs4, &[1, 3]));
        assert_eq!(cuda("all --annotation gpushim/gpus=none")?, None);
        Ok(())
    });
}
