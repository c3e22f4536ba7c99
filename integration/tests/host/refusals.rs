//! A bad request, bundle or configuration gives one clear error, and stops nothing else.

use crate::support::*;

#[test]
fn a_bad_request_gives_one_line_with_the_remedy() {
    on_host(Pairs4, || {
        for (requests, cause) in [
            ("gpu=0", "unknown annotation \"gpushim/gpu\"; did you mean \"gpushim/gpus\"?"),
            ("gpus=", "the value is empty"),
            ("gpus=0-4", "there is no GPU 0-4 to give: this caller can open 4 GPUs (0,1,2,3)"),
            ("gpus=0-99999999999", "there is no GPU 0-99999999999"),
            ("gpus=GPU-ffff", "there is no GPU GPU-ffff"),
            ("gpus=0 GPUS=1", "disagree"),
            ("gpus=0 peers=nvlnk", "did you mean \"nvlink\"?"),
            ("peers=all", "add gpushim/gpus"),
            ("rdma=nearst", "did you mean \"nearest\"?"),
        ] {
            assert_refused(&asking(requests)?, cause)?;
        }
        assert_refused(
            asking("")?.annotate("gpushim/gpus", "0\nlevel=error \u{1b}[2J")?,
            "0\\nlevel=error \\u{1b}[2J",
        )?;
        assert_refused(asking("")?.annotate("cdi.k8s.io/a", "card0")?, "is not a CDI name")?;
        assert_refused(
            asking("")?.annotate("cdi.k8s.io/a", "example.com/card=0")?,
            "searched /etc/cdi, /var/run/cdi",
        )?;
        assert_refused(
            asking("")?.env("GPUSHIM_GPUS=all")?,
            "use the annotation gpushim/gpus=all",
        )?;
        assert_refused(
            asking("gpus=0 peers=all")?.env("CUDA_VISIBLE_DEVICES=1")?,
            "count those from 0",
        )
    });
}

#[test]
fn a_host_without_the_hardware_says_so() {
    on_host(Plain, || {
        assert_refused(&asking("gpus=all")?, "no NVIDIA driver is loaded")?;
        assert_refused(&asking("rdma=nearest")?, "this host has no RDMA device")?;
        assert_eq!(asking("rdma=auto")?.probe()?.open, [""; 0]);
        Ok(())
    });
}

#[test]
fn a_bad_bundle_gives_one_line() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        let good = fs::read_to_string(bundle.config_path())?;
        for (text, cause) in [
            (&good[..good.len() / 2], "EOF while parsing"),
            ("", "does not start with a JSON object"),
            ("[]", "does not start with a JSON object"),
            (
                &good.replace("\"env\":[", "\"env\":[1,"),
                "invalid type: integer `1`, expected a string",
            ),
            (&" ".repeat(17 << 20), "over the limit of 16 MiB"),
        ] {
            write(bundle.config_path(), text)?;
            assert_refused(&bundle, cause)?;
        }
        fs::remove_file(bundle.config_path())?;
        assert_refused(&bundle, "config.json: No such file")?;

        write(bundle.config_path(), good)?;
        bind(&bundle.dir, &bundle.dir)?;
        run(&format!("mount -o remount,bind,ro {}", bundle.dir.display()))?;
        assert_refused(&bundle, "the bundle's directory must be writable")?;
        assert_eq!(names("/run/gpushim/containers"), [""; 0]);
        Ok(())
    });
}

#[test]
fn nothing_broken_stops_a_container_that_asked_for_nothing() {
    on_host(Pairs4, || {
        let asks = asking("gpus=0")?;
        write(driver::library_dir(Path::new("/")).join("libnvidia-ml.so.1"), "not a library")?;
        write("/run/gpushim/inventory.json", "{torn")?;
        write("/etc/cdi/nvidia.yaml", "kind: [nvidia.com/gpu")?;
        assert_refused(&asks, "libnvidia-ml.so.1 is not under /")?;
        assert_eq!(asking("rdma=nearest")?.probe()?.rdma_nodes(), ["rdma_cm", "uverbs0"]);
        write(host::CONFIG, "= not TOML")?;
        assert_refused(&asks, "/etc/gpushim/config.toml: line 1")?;

        // runc takes bytes that are not UTF-8, and text after the object.
        let plain = asking("")?;
        let mut bytes = fs::read(plain.env("ODD=@").map(Bundle::config_path)?)?;
        bytes.iter_mut().filter(|byte| **byte == b'@').for_each(|byte| *byte = 0xff);
        for bytes in [fs::read(plain.config_path())?, [&bytes[..], b" trailing"].concat()] {
            write(plain.config_path(), &bytes)?;
            assert_eq!(plain.probe()?.open, [""; 0]);
            assert_eq!(fs::read(plain.config_path())?, bytes);
        }
        Ok(())
    });
}

#[test]
fn a_broken_configuration_never_stops_state_kill_or_delete() {
    on_host(Pairs4, || {
        for (runtime, damage) in
            [("runc", "\u{0}\u{1}"), ("youki", "runtimes = ['youki']\n[[network")]
        {
            configure(&format!("runtimes = ['{runtime}']"))?;
            let bundle = asking("gpus=0 rdma=nearest")?;
            bundle.script("sleep 600")?.start("gpushim")?;
            write(host::CONFIG, damage)?;

            let state = || run(&format!("gpushim state {}", bundle.id));
            assert_has(&state()?, "running");
            run(&format!("gpushim kill {} KILL", bundle.id))?;
            wait_until("it stops", || state().is_ok_and(|state| state.contains("stopped")))?;
            run(&format!("gpushim delete {}", bundle.id))?;
            assert!(state().is_err() && leases().is_empty());
        }
        Ok(())
    });
}

#[test]
fn a_restore_is_refused_only_where_devices_would_be_missing() {
    on_host(Pairs4, || {
        let restore = format!("{} restore --image-path /run/image --detach", shim_for("true")?);
        asking("")?.command(&restore).succeed()?;
        assert_has(&asking("gpus=0")?.command(&restore).fail()?, "cannot be restored");
        Ok(())
    });
}

#[test]
fn cdi_names_of_two_vendors_or_past_the_limit_are_refused() {
    on_host(Pairs4, || {
        let bundle = asking("")?;
        assert_refused(
            bundle.annotate("cdi.k8s.io/a", "nvidia.com/gpu=0,amd.com/gpu=1")?,
            "one vendor's GPUs",
        )?;
        for key in 0..5 {
            bundle.annotate(
                &format!("cdi.k8s.io/{key}"),
                &(0..1000).map(|n| format!("a.b/c={n},")).collect::<String>(),
            )?;
        }
        assert_refused(&bundle, "over 4096 CDI names")?;
        configure(&"#".repeat(1 << 20))?;
        assert_refused(&asking("gpus=0")?, "over the limit of 1 MiB")
    });
}

#[test]
fn a_hooks_error_is_kept_where_crun_drops_it() {
    on_host(Pairs4, || {
        configure("[[network]]\ninterface = 'enp*'\nipam = { type = 'refuser' }")?;
        write_program(
            "/opt/cni/bin/refuser",
            "#!/bin/sh\necho '{\"msg\":\"no\",\"details\":\"never\"}'; [ $CNI_COMMAND = DEL ]",
        )?;
        asking("rdma=nearest")?.command(&format!("{} run", shim_for("crun")?)).fail()?;
        assert_has(&fs::read_to_string("/run/gpushim/last-hook-error")?, "refuser: no: never");
        Ok(())
    });
}
