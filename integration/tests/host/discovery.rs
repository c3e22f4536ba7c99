//! Finding the GPUs and the driver, and noticing when they change.

use crate::support::*;

const CTL: &str = "/usr/local/bin/gpushimctl";

/// Puts a script in the place of `gpushimctl`.
fn replace_ctl(script: &str) -> Result<()> {
    nix::mount::umount(CTL)?;
    write_program(CTL, format!("#!/bin/sh\n{script}"))
}

#[test]
fn creates_that_start_together_discover_once_and_a_new_driver_is_noticed() {
    on_host(Nvswitch8, || {
        replace_ctl(&format!(
            "echo >> /run/discoveries; exec {} \"$@\"",
            product("gpushimctl")?.display()
        ))?;
        let image = image::small()?;
        let start = || {
            Bundle::new(&image)?
                .ask("gpus=0")?
                .script("nvidia-smi; stat -c %t /dev/nvidia-uvm")?
                .run()
        };
        for output in at_once(8, start) {
            assert_has(&output?, driver::VERSION);
        }
        assert_eq!(fs::read("/run/discoveries")?.len(), 1);

        driver::load_module(&Nvswitch8.machine(), "580.65.06", 0x7b)?;
        assert_refused(&asking("gpus=0")?, "does not match the kernel's driver")?;
        driver::install_files(&Nvswitch8.machine(), "580.65.06", Path::new("/"))?;
        // A reload of the module leaves the old device node behind.
        host::char_device("/dev/nvidia-uvm", driver::UVM_MAJOR, 0)?;
        fs::remove_file("/run/discoveries")?;
        for output in at_once(50, start) {
            let output = output?;
            assert_has(&output, "580.65.06");
            assert_has(&output, "\n7b\n");
        }
        assert_eq!(fs::read("/run/discoveries")?.len(), 1);
        Ok(())
    });
}

#[test]
fn missing_uvm_nodes_are_made_and_the_module_is_loaded_for_them() {
    on_host(Pairs4, || {
        let remove = || run("rm /dev/nvidia-uvm /dev/nvidia-uvm-tools");
        remove()?;
        assert_eq!(asking("gpus=0")?.probe()?.cuda, uuids(Pairs4, &[0]));

        driver::list_majors(None)?;
        write_program("/usr/bin/modprobe", "#!/bin/sh\nexit 1")?;
        assert_refused(&asking("gpus=0")?, "is left from an earlier load of nvidia-uvm")?;
        remove()?;
        assert_refused(&asking("gpus=0")?, "nvidia-modprobe -u -c0")?;
        let load = format!(
            "#!/bin/sh\n[ \"$*\" = '-u -c0' ] && printf '195 nvidia\\n127 nvidia-uvm\\n' >{SCRATCH}/devices"
        );
        write_program("/usr/bin/nvidia-modprobe", load)?;
        assert_eq!(
            asking("gpus=0")?.script("stat -c %t:%T /dev/nvidia-uvm*")?.run()?,
            "7f:0\n7f:1\n"
        );
        Ok(())
    });
}

#[test]
fn the_driver_may_be_anywhere_and_in_no_loader_cache() {
    on_host(Plain, || {
        let (machine, root) = (Pairs4.machine(), Path::new("/run/vendor/driver"));
        driver::install_files(&machine, driver::VERSION, root)?;
        driver::load_module(&machine, driver::VERSION, driver::UVM_MAJOR)?;
        fs::rename(driver::library_dir(root), root.join("lib64"))?;
        // The link is absolute, like those in a driver container's root.
        link(format!("/lib64/libcuda.so.{}", driver::VERSION), root.join("lib64/libcuda.so.1"))?;
        assert_refused(&asking("gpus=1")?, "set driver_root")?;
        fs::create_dir(root.join("dev"))?;
        run(
            "cp -a /dev/nvidiactl /dev/nvidia0 /dev/nvidia1 /dev/nvidia2 /dev/nvidia3 /run/vendor/driver/dev",
        )?;
        configure("driver_root = '/run/vendor/driver'")?;
        let report = asking("gpus=1")?
            .script("nvidia-smi && cat /etc/OpenCL/vendors/* && probe")?
            .probe()?;
        assert_eq!(report.cuda, uuids(Pairs4, &[1]));
        assert!(root.join("dev/nvidia-uvm").exists());
        Ok(())
    });
}

#[test]
fn a_discovery_that_crashes_is_reported_and_a_corrupt_inventory_is_rebuilt() {
    on_host(Pairs4, || {
        write("/run/gpushim/inventory.json", "{torn")?;
        assert_eq!(asking("gpus=0")?.probe()?.cuda, uuids(Pairs4, &[0]));
        write("/run/gpushim/inventory.json", "")?;
        replace_ctl("kill -SEGV $$")?;
        assert_refused(&asking("gpus=0")?, "gpushimctl ended with signal: 11")
    });
}

#[test]
fn a_confined_caller_counts_its_own_gpus_and_leaves_the_hosts_inventory_alone() {
    on_host(Pairs4, || {
        run("chmod 600 /dev/nvidia0 /dev/nvidia1")?;
        let listed = |user: &str| {
            let listing: Value =
                serde_json::from_str(&run(&format!("{user} gpushimctl list --json"))?)?;
            let gpus = listing["gpus"].as_array().context("no GPUs")?;
            anyhow::Ok(
                gpus.iter()
                    .map(|gpu| gpu["uuid"].as_str().map(String::from))
                    .collect::<Option<Vec<_>>>(),
            )
        };
        write("/run/user/1000/.keep", "")?;
        run("chown 1000 /run/user/1000")?;
        let user =
            "env XDG_RUNTIME_DIR=/run/user/1000 setpriv --reuid 1000 --regid 1000 --clear-groups";
        assert_eq!(listed(user)?, uuids(Pairs4, &[2, 3]));
        assert!(!Path::new("/run/gpushim").exists());
        assert_eq!(listed("")?, uuids(Pairs4, &[0, 1, 2, 3]));
        assert_eq!(listed(user)?, uuids(Pairs4, &[2, 3]));
        Ok(())
    });
}

#[test]
fn a_failed_gpu_stops_only_requests_that_it_could_mislead() {
    on_host(Pairs4, || {
        let mut machine = Pairs4.machine();
        asking("gpus=all")?.run()?;
        machine.gpus[1].lost = true;
        driver::describe(&machine)?;
        assert_has(&run("gpushimctl discover")?, "warning: NVML cannot read GPU 1");
        for name in [&machine.gpus[2].uuid, &machine.gpus[2].pci] {
            assert_eq!(asking(&format!("gpus={name}"))?.probe()?.cuda, uuids(Pairs4, &[2]));
        }
        for request in ["gpus=2", "gpus=all"] {
            assert_refused(&asking(request)?, "NVML cannot read GPU 1")?;
        }
        act_as_daemon("slurmstepd")?;
        assert_refused(
            asking("")?.env("SLURM_JOB_ID=1")?.env("CUDA_VISIBLE_DEVICES=2")?,
            "by UUID",
        )?;
        assert_has(&command("gpushimctl doctor").fail()?, "1 fault");
        Ok(())
    });
}

#[test]
fn gpus_that_are_bound_again_with_each_others_minors_are_noticed() {
    on_host(Pairs4, || {
        let mut machine = Pairs4.machine();
        assert_eq!(asking("gpus=0")?.probe()?.gpu_minors(), [1]);
        (machine.gpus[0].minor, machine.gpus[1].minor) = (0, 1);
        driver::describe(&machine)?;
        for gpu in &machine.gpus[..2] {
            link("elsewhere", format!("/sys/bus/pci/drivers/nvidia/{}", gpu.pci))?;
        }
        let report = asking("gpus=0")?.probe()?;
        assert_eq!((report.gpu_minors(), report.cuda), (vec![0], uuids(Pairs4, &[0])));
        Ok(())
    });
}

#[test]
fn drm_nodes_that_appear_after_a_discovery_are_given() {
    on_host(Pairs4, || {
        let drm = format!("/sys/bus/pci/devices/{}/drm", Pairs4.machine().gpus[0].pci);
        run(&format!("mv {drm} /dev/dri/card1 /dev/dri/renderD129 /run"))?;
        assert_eq!(asking("gpus=0")?.probe()?.drm, [""; 0]);
        run(&format!("mv /run/drm {drm}"))?;
        run("mv /run/card1 /run/renderD129 /dev/dri")?;
        assert_eq!(asking("gpus=0")?.probe()?.drm, ["/dev/dri/card1", "/dev/dri/renderD129"]);
        Ok(())
    });
}

#[test]
fn an_excluded_gpu_is_not_waited_for() {
    on_host(Pairs4, || {
        write(
            "/proc/driver/nvidia/gpus/0000:f0:00.0/information",
            "Model: \t\t A40\nGPU Excluded:\t Yes\n",
        )?;
        assert_eq!(asking("gpus=all")?.probe()?.cuda, uuids(Pairs4, &[0, 1, 2, 3]));
        let mut caches = names("/run/gpushim");
        caches.retain(|name| name.starts_with("inventory"));
        assert_eq!(caches, ["inventory.json", "inventory.lock"]);
        Ok(())
    });
}

#[test]
fn the_first_container_loads_the_driver_and_gets_the_modeset_node() {
    on_host(Pairs4, || {
        run("mv /proc/driver/nvidia/version /dev/nvidia-modeset /run")?;
        let script = "#!/bin/sh\ncase $* in\n'') /bin/mv /run/version /proc/driver/nvidia;;\n-m) /bin/mv /run/nvidia-modeset /dev;;\nesac";
        write_program("/usr/bin/nvidia-modprobe", script)?;
        let idle_pod = asking("gpus=0")?;
        assert_refused(
            idle_pod.annotate("io.kubernetes.cri.sandbox-uid", "a")?,
            "no NVIDIA driver",
        )?;
        assert_eq!(
            asking("gpus=0")?.script("test -c /dev/nvidia-modeset && probe")?.probe()?.cuda,
            uuids(Pairs4, &[0])
        );
        Ok(())
    });
}

#[test]
fn a_driver_without_modeset_is_asked_for_it_once_even_after_a_report_has_discovered_it() {
    on_host(Pairs4, || {
        fs::remove_file("/dev/nvidia-modeset")?;
        write_program("/usr/bin/nvidia-modprobe", "#!/bin/sh\necho \"$*\" >>/run/calls")?;
        assert_has(&run("gpushimctl explain --gpus 0")?, "load the nvidia-modeset module");
        for _ in 0..3 {
            asking("gpus=0")?.run()?;
        }
        assert_eq!(fs::read_to_string("/run/calls")?, "-m\n");
        Ok(())
    });
}

#[test]
fn starts_that_race_to_load_modeset_all_get_its_device_node() {
    on_host(Pairs4, || {
        run("mv /dev/nvidia-modeset /run")?;
        // The first call waits for a second one, so the second start begins while it is running.
        let script = "#!/bin/sh\n/bin/mkdir /run/first || exec /bin/mv /run/nvidia-modeset /dev\n\
                      until [ -e /dev/nvidia-modeset ]; do /bin/sleep 0.05; done";
        write_program("/usr/bin/nvidia-modprobe", script)?;
        let (first, second) = (asking("gpus=0")?, asking("gpus=1")?);
        let has_modeset = |bundle: &Bundle| bundle.script("test -c /dev/nvidia-modeset")?.run();
        std::thread::scope(|scope| {
            let started = scope.spawn(|| has_modeset(&first));
            wait_until("the first start runs the loader", || Path::new("/run/first").exists())?;
            has_modeset(&second).and(started.join().unwrap()).map(drop)
        })
    });
}

#[test]
fn a_stale_device_node_is_repaired_beside_a_line_of_proc_devices_that_has_no_name() {
    on_host(Pairs4, || {
        fs::write(
            format!("{SCRATCH}/devices"),
            "Character devices:\n195 nvidia\n240 \n127 nvidia-uvm\n",
        )?;
        assert_eq!(asking("gpus=0")?.script("stat -c %t /dev/nvidia-uvm")?.run()?, "7f\n");
        Ok(())
    });
}
