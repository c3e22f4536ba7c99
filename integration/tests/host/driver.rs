//! The driver's files in a container, and the hook that puts them there.

use std::process::Stdio;

use crate::support::*;

#[test]
fn the_real_machines_distribution_loads_the_driver_and_keeps_its_libraries() {
    on_host(Pairs4, || {
        // An overlay does not see the mounts in its lower layer, so this root has no driver.
        let bundle = Bundle::new(Path::new("/"))?;
        image::add_program(&bundle.root(), &built("probe")?, "usr/bin/probe")?;
        let before = bundle.script("ldconfig -p")?.run()?;
        let script = "ldconfig -p; env -i /usr/bin/nvidia-smi && ldconfig && probe";
        let output = bundle.ask("gpus=1")?.script(script)?.run()?;
        let (ours, theirs): (Vec<_>, Vec<_>) =
            libraries(&output).into_iter().partition(|line| line.contains("/usr/lib/gpushim/"));
        assert_eq!(theirs, libraries(&before));
        assert_has(&ours.concat(), "=> /usr/lib/gpushim/lib/libcuda.so.1");
        assert_has(&output, &format!("Driver Version: {}", driver::VERSION));
        assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
        Ok(())
    });
}

#[test]
fn root_in_the_container_cannot_write_the_hosts_driver() {
    on_host(Pairs4, || {
        let script = "for f in /usr/lib/gpushim/lib/* /usr/lib/gpushim/bin/* /usr/lib/gpushim/new /usr/share/nvidia/*; do touch $f; done 2>&1";
        let output = asking("gpus=0")?.script(&format!("{script}; true"))?.run()?;
        assert!(
            output.lines().count() > 44
                && output.lines().all(|line| line.ends_with("Read-only file system")),
            "{output}"
        );
        Ok(())
    });
}

#[test]
fn the_images_own_copy_of_the_driver_loses() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        write_program(
            driver::library_dir(&bundle.root()).join("libcuda.so.1"),
            driver::empty_library("libcuda.so.1")?,
        )?;
        write_program(bundle.root().join("usr/bin/nvidia-smi"), "")?;
        image::index_libraries(&bundle.root())?;
        let output = bundle.script("nvidia-smi && probe")?.run()?;
        assert_has(&output, "GPU 0: NVIDIA A40");
        assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

#[test]
fn a_mounted_stub_is_no_driver() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        add_bind(&bundle, "/dev/null", "/usr/local/cuda/lib64/stubs/libcuda.so.1")?;
        assert_eq!(bundle.probe()?.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

#[test]
fn a_mounted_library_is_completed_and_a_mounted_driver_is_left_alone() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        let [cuda, nvml] = ["libcuda.so.1", "libnvidia-ml.so.1"]
            .map(|name| driver::library_dir(Path::new("/")).join(name).display().to_string());
        add_bind(&bundle, &cuda, &cuda)?;
        bundle.script(&format!("! [ -L {cuda} ] && nvidia-smi && ldconfig -p && probe"))?;
        let output = bundle.run()?;
        assert!(!bundle.root().join("usr/lib/gpushim").exists());
        assert_has(&output, "GPU 0: NVIDIA A40");
        assert_has(&output, "libnvidia-encode.so.1");
        assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[0]));

        let bundle = asking("gpus=0")?;
        add_bind(&bundle, &cuda, &cuda)?;
        add_bind(&bundle, &nvml, &nvml)?;
        let report = bundle.script("! [ -e /usr/lib/gpushim ] && probe")?.probe()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

/// This C program starts each real loader, which then looks for its vendors' libraries.
const START_LOADERS: &str = r#"
    #include <dlfcn.h>
    #define CALL(library, name) ((long (*)()) dlsym(dlopen(library, RTLD_NOW), name))
    int main(void) {
        unsigned count = 0;
        CALL("libOpenCL.so.1", "clGetPlatformIDs")(0L, 0L, &count);
        CALL("libvulkan.so.1", "vkEnumerateInstanceExtensionProperties")(0L, &count, 0L);
        CALL("libEGL.so.1", "eglGetDisplay")(0L);
    }"#;

#[test]
fn the_real_egl_vulkan_and_opencl_loaders_find_the_driver() {
    on_host(Pairs4, || {
        let image = image::small()?;
        let loaders = driver::library_dir(&host::tool("loaders")?);
        for name in
            names(&loaders).iter().filter(|name| name.ends_with(".so.1") || name.ends_with(".so.0"))
        {
            image::add_program(&image, &loaders.join(name), &format!("usr/lib/{name}"))?;
        }
        image::compile("cc", START_LOADERS, &image.join("bin/loaders"))?;
        image::index_libraries(&image)?;
        for read_only in [false, true] {
            let bundle = Bundle::new(&image)?;
            bundle.ask("gpus=2 peers=all")?.script("LD_DEBUG=libs loaders 2>&1; probe")?;
            if read_only {
                bundle.edit(|config| config["process"]["user"]["uid"] = 1000.into())?;
                make_read_only(&bundle)?;
            }
            let output = bundle.run()?;
            let dir = if read_only { "/dev/gpushim" } else { "/usr/lib/gpushim" };
            for library in ["libnvidia-opencl.so.1", "libGLX_nvidia.so.0", "libEGL_nvidia.so.0"] {
                assert_has(&output, &format!("calling init: {dir}/lib/{library}"));
            }
            assert_eq!(output.parse::<Report>()?.drm, ["/dev/dri/card3", "/dev/dri/renderD131"]);
        }

        let script = "readlink /dev/dri/by-path/*86:00.0-render; cat /lib/firmware/nvidia/*/* /etc/nvidia/*/*";
        let output = asking("gpus=2 peers=all")?.script(script)?.run()?;
        assert_has(&output, &format!("../renderD131\n{}", driver::VERSION));
        assert_has(&output, "[\"EGLVisibleDGPUDevices\",8]");
        Ok(())
    });
}

#[test]
fn the_container_is_told_not_to_make_device_nodes() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        // Only the host's /proc has the simulated driver in it.
        bundle.edit(|config| {
            config["mounts"][0] =
                json!({ "source": "/proc", "destination": "/proc", "options": ["rbind"] })
        })?;
        bundle.share_namespace("pid", None)?;
        let output = bundle.script("cat /proc/driver/nvidia/params")?.run()?;
        assert_eq!(output, "ModifyDeviceFiles: 0\nDeviceFileMode: 438\n");
        assert_has(&fs::read_to_string("/proc/driver/nvidia/params")?, "ModifyDeviceFiles: 1");
        Ok(())
    });
}

#[test]
fn the_hook_finishes_what_an_early_child_could_not_do() {
    on_host(Pairs4, || {
        let image = image::small()?;
        run("gpushimctl discover")?;
        // The first fault stops the child from being made, and the others kill it at work.
        for fault in [
            "/^clone$:error=EAGAIN:when=1",
            "symlinkat:signal=KILL:when=9",
            "utimensat:signal=KILL:when=1",
        ] {
            let bundle = Bundle::new(&image)?;
            bundle.ask("gpus=0")?.script("nvidia-smi && cat /etc/OpenCL/vendors/* && probe")?;
            let strace = format!("strace -f -b execve -o /run/trace -einject={fault} gpushim run");
            let output = bundle.command(&strace).output()?;
            let trace = fs::read_to_string("/run/trace")?;
            assert!(trace.contains("INJECTED") || trace.contains("killed by SIGKILL"), "{fault}");
            let output = String::from_utf8(output.stdout)?;
            assert_has(&output, "libnvidia-opencl.so.1");
            assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[0]), "{fault}");
        }
        Ok(())
    });
}

#[test]
fn a_bundle_from_before_the_hook_wrote_the_gpu_profile_still_starts() {
    on_host(Pairs4, || {
        let bundle = asking("gpus=0")?;
        edit_only(&bundle)?;
        bundle.edit(|config| {
            let driver = config["io.gpushim.driver"].as_object_mut().unwrap();
            assert!(driver.remove("gpuMask").is_some());
        })?;
        let report: Report = bundle.command("runc run").succeed()?.parse()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

#[test]
fn a_hook_waits_for_the_state_unless_its_output_is_piped_as_by_runc() {
    on_host(Plain, || {
        let hook = |output: Stdio| {
            let mut hook = command("gpushim --gpushim-hook {}");
            hook.stdin(Stdio::piped()).stdout(output).stderr(Stdio::null()).spawn()
        };
        let (mut by_crun, mut by_runc) = (hook(Stdio::null())?, hook(Stdio::piped())?);
        wait_until("runc's hook has ended", || by_runc.try_wait().is_ok_and(|end| end.is_some()))?;
        let calls = format!("/proc/{}/syscall", by_crun.id());
        let reading = format!("{} 0x0 ", nix::libc::SYS_read);
        wait_until("crun's hook waits for its input", || {
            fs::read_to_string(&calls).is_ok_and(|call| call.starts_with(&reading))
        })?;
        assert!(!by_crun.wait()?.success());
        Ok(())
    });
}

#[test]
fn x_modules_are_at_the_hosts_path_too_and_leave_another_distributions_links_in_place() {
    on_host(Pairs4, || {
        let module = driver::library_dir(Path::new("/")).join("nvidia/xorg/nvidia_drv.so");
        write(&module, "module\n")?;
        let root = scratch_dir("image")?;
        image::add_program(&root, &on_path("busybox").context("no busybox")?, "bin/sh")?;
        write(root.join("usr/lib64/libc.so.6"), "")?;
        fs::create_dir(root.join("etc"))?;
        let bundle = Bundle::new(&root)?;
        let script = format!(
            "read a <{}; read b </usr/lib/xorg/modules/drivers/nvidia_drv.so; echo $a $b /usr/*/libcuda.so /usr/*/*-gnu/libcuda.so",
            module.display()
        );
        bundle.ask("gpus=0")?.script(&script)?;
        for _restart in 0..2 {
            assert_eq!(
                bundle.run()?,
                "module module /usr/lib64/libcuda.so /usr/*/*-gnu/libcuda.so\n"
            );
        }
        Ok(())
    });
}
