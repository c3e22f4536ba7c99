//! CDI specs whose hooks call NVIDIA's toolkit, on a host that does not have it.

use gpushim_integration::isolate::on_real_path;

use crate::support::*;

const CTK: &str = "/usr/bin/nvidia-ctk";
const CDI_HOOK: &str = "/usr/bin/nvidia-cdi-hook";
const SPEC: &str = "/var/run/cdi/nvidia.json";
/// No loader searches this directory unless it is told to.
const LIB: &str = "/usr/lib/vendor";
const PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

fn hook(program: &str, line: &str) -> Value {
    let name = if program == CTK { "nvidia-ctk hook" } else { "nvidia-cdi-hook" };
    let args: Vec<_> = name.split(' ').chain(line.split(' ')).collect();
    json!({ "hookName": "createContainer", "path": program, "args": args })
}

/// The edits for GPU 1. As in an older toolkit's specs, no hook links the sonames.
fn edits(program: &str) -> Value {
    let bind = |from: &Path, to: &str| json!({ "hostPath": from, "containerPath": to, "options": ["ro", "bind"] });
    let mut mounts = vec![bind("/usr/bin/nvidia-smi".as_ref(), "/usr/bin/nvidia-smi")];
    for stem in ["libcuda", "libnvidia-ml"] {
        let name = format!("{stem}.so.{}", driver::VERSION);
        mounts.push(bind(&driver::library_dir("/".as_ref()).join(&name), &format!("{LIB}/{name}")));
    }
    let hooks = [
        &format!("create-symlinks --link libcuda.so.1::{LIB}/libcuda.so"),
        "create-symlinks --link ../card1::/dev/dri/by-path/pci-card",
        "chmod --mode 750 --path /dev/dri --path /dev/absent",
        &format!("enable-cuda-compat --host-driver-version={}", driver::VERSION),
        &format!("update-ldcache --folder {LIB}"),
        "disable-device-node-modification",
        "update-application-profile",
    ];
    let nodes =
        [&gpu_node(), "/dev/nvidiactl", "/dev/nvidia-uvm"].map(|path| json!({ "path": path }));
    json!({ "deviceNodes": nodes, "mounts": mounts, "hooks": hooks.map(|line| hook(program, line)) })
}

fn gpu_node() -> String {
    format!("/dev/nvidia{}", Pairs4.machine().gpus[1].minor)
}

fn write_spec(edits: Value) -> Result<()> {
    let devices = json!([{ "name": "1", "containerEdits": edits }]);
    let spec = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices });
    write(SPEC, spec.to_string())
}

fn naming_the_spec() -> Result<Bundle> {
    let bundle = asking("")?;
    bundle.annotate("cdi.k8s.io/gpu", "nvidia.com/gpu=1")?;
    Ok(bundle)
}

/// Returns a bundle that asks gpushim for nothing, because its engine has applied the edits.
fn applied_by_engine(edits: &Value) -> Result<Bundle> {
    let bundle = asking("")?;
    let each = |key: &str| edits[key].as_array().cloned().unwrap_or_default();
    for node in each("deviceNodes") {
        add_device(&bundle, node["path"].as_str().context("no path")?, true)?;
    }
    for mount in each("mounts") {
        let (source, destination) = (&mount["hostPath"], &mount["containerPath"]);
        let options = &mount["options"];
        bundle.push(
            "/mounts",
            json!({ "source": source, "destination": destination, "options": options }),
        )?;
    }
    for hook in each("hooks") {
        bundle.push(
            "/hooks/createContainer",
            json!({ "path": hook["path"], "args": hook["args"] }),
        )?;
    }
    Ok(bundle)
}

fn with_hook(line: &str) -> Result<Bundle> {
    applied_by_engine(&json!({ "hooks": [hook(CDI_HOOK, line)] }))
}

fn assert_has_driver(bundle: &Bundle, runtime: &str) -> Result<()> {
    bundle.script(&format!(
        "nvidia-smi >/dev/null && ldconfig -p | grep -c '=> {LIB}/' && \
         readlink /dev/dri/by-path/pci-card && stat -c %a /dev/dri && cat {PROFILE} && echo && probe"
    ))?;
    let output = bundle.command(&format!("{runtime} run")).succeed()?;
    assert!(output.starts_with("3\n../card1\n750\n"), "{runtime}: {output}");
    let mask = 1 << Pairs4.machine().gpus[1].minor;
    assert_has(&output, &format!("[\"EGLVisibleDGPUDevices\",{mask}]"));
    assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
    Ok(())
}

#[test]
fn a_spec_works_whether_the_engine_or_gpushim_applies_it() {
    on_host(Pairs4, || {
        for (program, runtime) in [(CTK, "runc"), (CDI_HOOK, "crun")] {
            write_spec(edits(program))?;
            let shim = shim_for(runtime)?;
            let both = applied_by_engine(&edits(program))?;
            both.annotate("cdi.k8s.io/gpu", "nvidia.com/gpu=1")?;
            for bundle in [naming_the_spec()?, applied_by_engine(&edits(program))?, both] {
                assert_has_driver(&bundle, &shim)?;
                let first = (bundle.config()?["hooks"].take(), tree(&bundle.root())?);
                assert_eq!(first.0["createContainer"].as_array().map(Vec::len), Some(7));
                assert_has_driver(&bundle, &shim)?;
                assert_eq!((bundle.config()?["hooks"].take(), tree(&bundle.root())?), first);
                bundle.script("ldconfig && nvidia-smi")?.run()?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_root_that_the_runtime_makes_read_only_gets_the_driver() {
    on_host(Pairs4, || {
        // crun 1.8 makes the root read-only before the hooks run, which the toolkit's fail on too.
        for runtime in ["runc", "youki"] {
            let bundle = applied_by_engine(&edits(CDI_HOOK))?;
            bundle.edit(|config| config["root"]["readonly"] = true.into())?;
            assert_has_driver(&bundle, &shim_for(runtime)?)?;
        }
        Ok(())
    });
}

#[test]
fn a_link_to_gpushim_serves_an_engine_that_runs_plain_runc() {
    on_host(Pairs4, || {
        for program in [CTK, CDI_HOOK] {
            link("/usr/local/bin/gpushim", program)?;
            assert_has_driver(&applied_by_engine(&edits(program))?, "runc")?;
        }
        assert_has(&command("nvidia-ctk cdi generate").fail()?, "only the command `hook`");
        Ok(())
    });
}

#[test]
fn an_installed_toolkit_keeps_its_hooks() {
    on_host(Pairs4, || {
        let bundle = with_hook("noop")?;
        bundle.script("true")?;
        let original = bundle.config()?;
        bundle.run()?;
        let explained = run(&format!("gpushimctl explain --bundle {}", bundle.dir.display()))?;
        assert_has(&explained, "so gpushim does its work");

        write_program(CDI_HOOK, "#!/bin/sh\necho \"$@\" >/run/called\n")?;
        bundle.run()?;
        assert_eq!(
            (fs::read_to_string("/run/called")?, bundle.config()?),
            ("noop\n".into(), original)
        );
        Ok(())
    });
}

#[test]
fn a_hook_that_is_added_between_two_starts_joins_the_toolkits() {
    on_host(Pairs4, || {
        let bundle = with_hook("create-symlinks --link ../card1::/dev/link")?;
        bundle.script("readlink /dev/link")?.run()?;
        bundle.push("/hooks/createContainer", json!({ "path": "/bin/true" }))?;
        assert_eq!(bundle.run()?, "../card1\n");
        assert_eq!(bundle.config()?["hooks"]["createContainer"].as_array().map(Vec::len), Some(2));
        Ok(())
    });
}

#[test]
fn a_pod_gets_what_its_engine_gave_it_and_no_more() {
    on_host(Pairs4, || {
        let bundle = applied_by_engine(&edits(CTK))?;
        for (key, value) in
            [("sandbox-uid", "1"), ("sandbox-namespace", "web"), ("container-name", "main")]
        {
            bundle.annotate(&format!("io.kubernetes.cri.{key}"), value)?;
        }
        let before = bundle.env("NVIDIA_VISIBLE_DEVICES=void")?.config()?;
        assert_has_driver(&bundle, "gpushim")?;
        let after = bundle.config()?;
        for part in ["/linux", "/mounts", "/process/env", "/process/user"] {
            assert_eq!(after.pointer(part), before.pointer(part), "{part}");
        }
        Ok(())
    });
}

fn add_compat(bundle: &Bundle, version: &str) -> Result<()> {
    let (root, dir) = (bundle.root(), "usr/local/cuda/compat");
    let library = driver::working_library("libcuda.so.1", &Pairs4.machine(), version)?;
    write(root.join(dir).join(format!("libcuda.so.{version}")), library)
}

#[test]
fn a_compat_library_wins_only_if_it_suits_the_driver() {
    on_host(Pairs4, || {
        write_spec(edits(CDI_HOOK))?;
        for (version, winner) in [("535.230.02", 570), ("580.65.06", 580)] {
            let bundle = naming_the_spec()?;
            add_compat(&bundle, version)?;
            assert_eq!(bundle.probe()?.cuda_driver, Some(winner), "{version}");
            let after_ldconfig = bundle.script("ldconfig && probe")?.probe()?;
            assert_eq!(after_ldconfig.cuda_driver, Some(winner), "{version}");
        }
        Ok(())
    });
}

#[test]
fn the_drivers_parameters_are_masked_in_the_container_only() {
    on_host(Pairs4, || {
        let bundle = with_hook("disable-device-node-modification")?;
        // Only the host's /proc has the simulated driver's files.
        bundle.edit(|config| {
            config["mounts"][0] =
                json!({ "source": "/proc", "destination": "/proc", "options": ["rbind"] })
        })?;
        let script = "cd /proc; ! echo 2>/dev/null >driver/nvidia/params && \
                      ! grep 'tmpfs /proc/fs tmpfs .*size=64k' mounts && head -1 driver/nvidia/params";
        assert_eq!(
            bundle.share_namespace("pid", None)?.script(script)?.run()?,
            "ModifyDeviceFiles: 0\n"
        );
        assert_has(&fs::read_to_string("/proc/driver/nvidia/params")?, "ModifyDeviceFiles: 1");
        Ok(())
    });
}

#[test]
fn an_images_links_lead_no_change_to_the_host_or_a_volume() {
    on_host(Pairs4, || {
        let outside = scratch_dir("outside")?;
        write(outside.join("file"), "the host's")?;
        let state = || anyhow::Ok((tree(&outside)?, fs::metadata(&outside)?.permissions()));
        let before = state()?;
        for target in [&*outside, "/volume".as_ref()] {
            let lines = [
                "create-symlinks --link a::/way/file --link a::/way/new/link",
                "chmod --mode 700 --path /way",
                "update-ldcache --folder /way",
                "update-application-profile",
            ];
            let hooks = lines.map(|line| hook(CDI_HOOK, line));
            let bundle = applied_by_engine(
                &json!({ "hooks": hooks, "deviceNodes": [{ "path": gpu_node() }] }),
            )?;
            add_bind(&bundle, &outside, "/volume")?;
            fs::create_dir_all(bundle.root().join(outside.strip_prefix("/")?))?;
            fs::remove_dir_all(bundle.root().join("etc/ld.so.conf.d"))?;
            for path in ["way", "etc/nvidia", "etc/ld.so.conf.d"] {
                link(target, bundle.root().join(path))?;
            }
            bundle.script("true")?.run()?;
            assert_eq!(state()?, before, "{}", target.display());
        }
        Ok(())
    });
}

#[test]
fn an_unknown_hook_is_skipped_with_a_warning_and_an_unknown_option_is_refused() {
    on_host(Pairs4, || {
        let output = with_hook("newer --option")?.command("gpushim run").output()?;
        assert!(output.status.success());
        assert_has(&String::from_utf8(output.stderr)?, "does not know the hook \"newer\"");
        assert_refused(&with_hook("update-ldcache --newer")?, "unknown argument \"--newer\"")
    });
}

#[test]
fn a_memory_limit_is_refused_and_its_hook_does_not_stop_other_containers() {
    on_host(Pairs4, || {
        let bundle = with_hook("noop")?;
        let limits = hook(CDI_HOOK, "apply-cuda-memory-limits --driver-root / --gpu-id GPU-1");
        bundle.push("/hooks/createRuntime", json!({ "path": CDI_HOOK, "args": limits["args"] }))?;
        bundle.run()?;
        for bundle in [bundle, asking("gpus=0")?] {
            assert_refused(bundle.env("NVIDIA_GPU_MEMORY_LIMIT=4096")?, "cannot limit GPU memory")?;
        }
        Ok(())
    });
}

#[test]
fn doctor_names_a_hook_that_cannot_run() {
    on_host(Pairs4, || {
        for (hook, status, text) in [
            (hook(CTK, "update-ldcache"), "ok", "1 CDI names"),
            (hook(CTK, "newer"), "warning", "does not know the hook \"newer\""),
            (hook(CTK, "chmod --newer"), "fault", "gpushim cannot stand in"),
            (hook("/opt/other", "noop"), "fault", "/opt/other is missing"),
        ] {
            write_spec(json!({ "hooks": [hook] }))?;
            let output = command("gpushimctl doctor --json").output()?;
            let findings: Vec<Value> = serde_json::from_slice(&output.stdout)?;
            let found = findings.iter().find(|found| found["check"] == "specs").context("none")?;
            assert_eq!(found["status"], status, "{found}");
            assert_has(found["finding"].as_str().unwrap_or_default(), text);
        }
        Ok(())
    });
}

#[test]
fn a_real_spec_gives_the_container_that_the_real_hooks_give() {
    if on_real_path("nvidia-ctk").is_none() {
        return println!("skipped: nvidia-ctk is not on PATH");
    }
    on_host(Pairs4, || {
        for program in [CTK, CDI_HOOK] {
            let name = program.trim_start_matches("/usr/bin/");
            install(
                on_real_path(name).with_context(|| format!("{name} is not on PATH"))?,
                program,
            )?;
        }
        // The real hook fails if a container's /proc lacks this file, as it does on a simulated host.
        fs::remove_file("/proc/driver/nvidia/params")?;
        // The stand-in for libnvidia-sandboxutils is empty, so nvidia-ctk must not call it.
        run(&format!("{CTK} cdi generate --feature-flag disable-nvsandboxutils --output {SPEC}"))?;

        // The real ldconfig also lists a second copy of the loader, and may name /usr/lib by its link.
        let script = "find /usr /dev -type l | sort | while read l; do echo $l $(readlink $l); done; \
                      ldconfig -p | grep = | grep -v ld-linux | sed 's|=> /usr|=> |' | sort -u; nvidia-smi; probe";
        let containers = || {
            [None, Some("535.230.02"), Some("580.65.06")].map(|compat| {
                let bundle = naming_the_spec()?;
                compat.map(|version| add_compat(&bundle, version)).transpose()?;
                let output = bundle.script(script)?.run()?;
                let report: Report = output.parse()?;
                let listing: Vec<_> = output.lines().rev().skip(1).map(String::from).collect();
                anyhow::Ok((listing, report.cuda, report.cuda_driver, report.open))
            })
        };
        let real = containers();
        for program in [CTK, CDI_HOOK] {
            nix::mount::umount(program)?;
            fs::remove_file(program)?;
        }
        for (real, ours) in real.into_iter().zip(containers()) {
            let (real, ours) = (real?, ours?);
            let only = |a: &[String], b: &[String]| {
                a.iter().filter(|line| !b.contains(line)).cloned().collect::<Vec<_>>()
            };
            assert_eq!((only(&real.0, &ours.0), only(&ours.0, &real.0)), (vec![], vec![]));
            assert_eq!(ours, real);
            assert_eq!(ours.1, uuids(Pairs4, &[1]));
        }
        Ok(())
    });
}
