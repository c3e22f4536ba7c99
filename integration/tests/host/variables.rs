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

        let mounting = |name: &str| {
            let bundle = with("NVIDIA_IMEX_CHANNELS=none")?;
            add_bind(&bundle, "/dev/null", &format!("/var/run/nvidia-container-devices/{name}"))?;
            anyhow::Ok(bundle)
        };
        for name in ["2", "cdi/nvidia.com/gpu/2", "cdi/runtime.nvidia.com/gpu=2"] {
            assert_eq!(mounting(name)?.probe()?.cuda, uuids(Pairs4, &[2]), "{name}");
        }
        host::char_device("/dev/nvidia-caps-imex-channels/channel7", 126, 7)?;
        let open = mounting("imex/7")?.env("NVIDIA_IMEX_CHANNELS=3")?.probe()?.open;
        assert!(open.iter().any(|node| node.ends_with("channel7")), "{open:?}");
        assert_refused(&mounting("imex/x")?, "imex/x: use a channel's number")?;
        assert_refused(&mounting("cdi/x")?, "nvidia-container-devices/cdi/x")
    });
}

fn image(variables: &str) -> Result<Bundle> {
    let bundle = asking("")?;
    for variable in variables.split_whitespace() {
        bundle.env(variable)?;
    }
    Ok(bundle)
}

#[test]
fn a_legacy_cuda_image_gets_every_gpu() {
    on_host(Pairs4, || {
        assert_eq!(image("CUDA_VERSION=8.0.61")?.probe()?.cuda, uuids(Pairs4, &[0, 1, 2, 3]));
        assert_eq!(image("CUDA_VERSION=8.0")?.ask("gpus=1")?.probe()?.cuda, uuids(Pairs4, &[1]));
        for other in ["NVIDIA_REQUIRE_CUDA=cuda>=8.0", "NVIDIA_VISIBLE_DEVICES="] {
            assert_eq!(image("CUDA_VERSION=8.0")?.env(other)?.probe()?.open, [""; 0], "{other}");
        }
        Ok(())
    });
}

#[test]
fn a_legacy_cuda_image_still_starts_on_a_host_without_gpus() {
    on_host(Plain, || {
        let (report, warnings) = probe_with_warnings(&image("CUDA_VERSION=8.0")?)?;
        assert_has(&warnings, "CUDA_VERSION=8.0: this asks for NVIDIA's GPUs");
        assert_eq!(report.open, [""; 0]);
        Ok(())
    });
}

#[test]
fn a_swarm_task_gets_the_gpus_that_it_was_assigned() {
    on_host(Pairs4, || {
        let uuid = &Pairs4.machine().gpus[2].uuid[..12];
        for (name, variable, expected) in [
            ("GPU", "NVIDIA_VISIBLE_DEVICES=all", 2),
            ("NVIDIA-GPU", "DOCKER_RESOURCE_SSD=3", 2),
            ("GPU", "NVIDIA_VISIBLE_DEVICES=1", 1),
        ] {
            let task = image(&format!("DOCKER_RESOURCE_{name}={uuid} {variable}"))?;
            assert_eq!(task.probe()?.cuda, uuids(Pairs4, &[expected]), "{name} {variable}");
        }
        let counted = image("DOCKER_RESOURCE_GPU=1 NVIDIA_VISIBLE_DEVICES=all")?;
        assert_refused(&counted, "DOCKER_RESOURCE_GPU=1: this does not say which GPUs")
    });
}

#[test]
fn the_toolkits_cdi_names_are_honoured_or_refused() {
    on_host(Pairs4, || {
        let named = |name: &str| image(&format!("NVIDIA_VISIBLE_DEVICES={name}"));
        for name in ["nvidia.com/gpu=1", "runtime.nvidia.com/gpu=1"] {
            assert_eq!(named(name)?.probe()?.cuda, uuids(Pairs4, &[1]));
            for key in ["cdi.k8s.io/a", "nvidia.cdi.k8s.io/a"] {
                assert_eq!(named("all")?.annotate(key, name)?.probe()?.cuda, uuids(Pairs4, &[1]));
            }
        }
        assert_eq!(named("runtime.nvidia.com/gpu=none")?.probe()?.cuda, Some(Vec::new()));
        for name in
            ["management.nvidia.com/gpu=all", "nvidia.com/gds=all", "mode=gds", "gpu0", "all,0"]
        {
            assert_refused(&named(name)?, name)?;
        }
        let edits = json!({ "env": ["FROM_SPEC=1"] });
        let devices = json!([{ "name": "all", "containerEdits": edits }]);
        let spec = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gds", "devices": devices });
        write("/etc/cdi/gds.json", spec.to_string())?;
        assert_eq!(named("0,nvidia.com/gds=all")?.probe()?.var("FROM_SPEC"), Some("1"));
        Ok(())
    });
}

#[test]
fn what_an_image_needs_of_the_driver_and_cannot_have_is_named() {
    on_host(Pairs4, || {
        let warnings = |variable| anyhow::Ok(probe_with_warnings(&with(variable)?)?.1);
        assert_eq!(warnings("NVIDIA_DRIVER_CAPABILITIES=all")?, "");
        assert_has(
            &warnings("NVIDIA_DRIVER_CAPABILITIES=compute,compat32")?,
            "no 32-bit libraries",
        );
        assert_has(
            &warnings("NVIDIA_REQUIRE_CUDA=cuda>=13.0")?,
            "cuda>=13.0: the host's driver 570",
        );
        Ok(())
    });
}

#[test]
fn a_container_that_calls_nvidia_container_cli_is_left_to_it() {
    on_host(Pairs4, || {
        let bundle = image("NVIDIA_VISIBLE_DEVICES=all")?;
        let args = ["true", "oci-hook", "--", "/usr/bin/nvidia-container-cli", "--device=1"];
        bundle.push("/hooks/createRuntime", json!({ "path": "/bin/true", "args": args }))?;
        assert_eq!(bundle.probe()?.open, [""; 0]);
        assert_refused(bundle.ask("gpus=0")?, "nvidia-container-cli gives this container GPUs too")
    });
}

#[test]
fn doctor_names_the_toolkits_options_that_no_longer_apply() {
    on_host(Pairs4, || {
        let findings = |text: &str| {
            write("/etc/nvidia-container-runtime/config.toml", text)?;
            let output = command("gpushimctl doctor").output()?.stdout;
            anyhow::Ok(String::from_utf8(output)?)
        };
        let usual = "accept-nvidia-visible-devices-envvar-when-unprivileged = true\n\
                     [nvidia-container-runtime]\nmode = 'auto'\n\
                     [nvidia-container-runtime.modes.cdi]\ndefault-kind = 'nvidia.com/gpu'\n\
                     annotation-prefixes = ['cdi.k8s.io/']\nspec-dirs = ['/etc/cdi', '/var/run/cdi']\n";
        assert!(!findings(usual)?.contains("toolkit config"));
        for (table, key, value) in [
            ("", "accept-nvidia-visible-devices-envvar-when-unprivileged", "false"),
            ("", "supported-driver-capabilities", "'compute,utility'"),
            ("[features]", "ignore-imex-channel-requests", "true"),
            ("[nvidia-container-runtime]", "mode", "'csv'"),
            ("[nvidia-container-runtime.modes.cdi]", "default-kind", "'site.org/gpu'"),
            ("[nvidia-container-runtime.modes.cdi]", "annotation-prefixes", "['site.org/']"),
            ("[nvidia-container-runtime.modes.cdi]", "spec-dirs", "['/opt/cdi']"),
        ] {
            assert_has(
                &findings(&format!("{table}\n{key} = {value}\n"))?,
                &format!("{key} in /etc"),
            );
        }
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
        assert_eq!(cuda("all,capabilities=utility")?, uuids(Pairs4, &[0, 1, 2, 3]));
        assert_has(&run("--gpus all").fail()?, "add `--runtime gpushim`");

        write_program(HOOK, "#!/bin/sh\nexit 1")?;
        assert_eq!(cuda("\"device=1,3\"")?, uuids(Pairs4, &[1, 3]));
        assert_eq!(cuda("all --annotation gpushim/gpus=none")?, None);
        Ok(())
    });
}
