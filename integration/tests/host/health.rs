//! GPUs, links and fabrics whose state changes after a discovery.

use gpushim_integration::machines::{Gpu, Machine};

use crate::support::*;

const MINUTE: u64 = 60;
/// NVML's fabric states.
const IN_PROGRESS: u8 = 2;
const COMPLETED: u8 = 3;

/// Makes `gpushimctl` add a byte to a file at each discovery, and returns the function that counts them.
fn count_discoveries() -> Result<impl Fn() -> usize> {
    const CTL: &str = "/usr/local/bin/gpushimctl";
    nix::mount::umount(CTL)?;
    let real = product("gpushimctl")?;
    write_program(CTL, format!("#!/bin/sh\necho >>/run/count; exec {} \"$@\"", real.display()))?;
    Ok(|| fs::read("/run/count").unwrap_or_default().len())
}

/// Moves the times in root's caches back, as if `seconds` had passed.
fn let_time_pass(seconds: u64) -> Result<()> {
    let dir = Path::new("/run/gpushim");
    for name in names(dir).iter().filter(|name| name.ends_with(".json")) {
        let mut cache: Value = serde_json::from_slice(&fs::read(dir.join(name))?)?;
        for key in ["discovered_at", "links_unchanged_since"] {
            let time = &mut cache[key]["secs_since_epoch"];
            *time = (time.as_u64().context("no time")? - seconds).into();
        }
        write(dir.join(name), cache.to_string())?;
    }
    Ok(())
}

fn describe(model: Model, change: impl FnOnce(&mut Vec<Gpu>)) -> Result<()> {
    let mut machine = model.machine();
    change(&mut machine.gpus);
    driver::describe(&machine)
}

fn take_links_down(gpus: &mut [Gpu]) {
    gpus.iter_mut().for_each(|gpu| gpu.links.fill("down".into()));
}

fn sysfs(gpu: &Gpu, file: &str) -> String {
    format!("/sys/bus/pci/devices/{}/{file}", gpu.pci)
}

/// Returns the status and the text of one of doctor's findings.
fn finding(mut doctor: std::process::Command, check: &str) -> Result<String> {
    let findings: Vec<Value> = serde_json::from_slice(&doctor.arg("--json").output()?.stdout)?;
    let found = findings.iter().find(|found| found["check"] == check).context("no such check")?;
    let [status, text] = ["status", "finding"].map(|key| found[key].as_str().unwrap_or_default());
    Ok(format!("{status}: {text}"))
}

fn doctor(check: &str) -> Result<String> {
    finding(command("gpushimctl doctor"), check)
}

/// Starts a container, and returns what the start wrote to its standard error.
fn warnings(request: &str) -> Result<String> {
    Ok(report_and_stderr(&mut asking(request)?.command("gpushim run"))?.1)
}

/// Checks what starts and doctor make of a `Pairs4` whose GPU 1 has failed.
fn assert_gpu_1_is_failed(cause: &str) -> Result<()> {
    let gpus = Pairs4.machine().gpus;
    for gpu in ["1", "2", "all", &gpus[1].uuid, &gpus[1].pci] {
        assert_refused(&asking(&format!("gpus={gpu}"))?, cause)?;
    }
    let report = asking(&format!("gpus={} peers=all", gpus[2].pci))?.probe()?;
    assert_eq!((report.gpu_minors(), report.cuda), (vec![1, 2, 3], uuids(Pairs4, &[2])));
    let finding = doctor("driver")?;
    assert!(finding.starts_with("fault") && finding.contains(cause), "{finding}");
    Ok(())
}

#[test]
fn a_gpu_that_falls_off_the_bus_is_refused_at_once_and_without_nvml() {
    on_host(Pairs4, || {
        let discoveries = count_discoveries()?;
        asking("gpus=all")?.run()?;
        let config = sysfs(&Pairs4.machine().gpus[1], "config");
        write(&config, [0xff; 64])?;
        assert_refused(&asking("gpus=1")?, "0000:3b:00.0 has fallen off the bus")?;
        assert_eq!(discoveries(), 1);
        assert_gpu_1_is_failed("fallen off the bus")?;

        // A virtual function's IDs are all ones while it works.
        write(&config, [0xff, 0xff, 0xff, 0xff, 0x04, 0x00, 0x10, 0x00])?;
        assert_eq!(asking("gpus=1")?.probe()?.cuda, uuids(Pairs4, &[1]));

        for gpu in &Pairs4.machine().gpus {
            write(sysfs(gpu, "config"), [0xff; 64])?;
        }
        assert_refused(&asking("gpus=all")?, "fallen off the bus")
    });
}

#[test]
fn an_exec_computes_on_its_own_gpu_after_another_has_failed() {
    on_host(Pairs4, || {
        let discoveries = count_discoveries()?;
        let bundle = asking("gpus=2,3 peers=all")?;
        bundle.script("sleep 600")?.start("gpushim")?;
        let assert_exec_lists = |flags: &str, expected: &str| {
            let before = discoveries();
            let report: Report =
                run(&format!("gpushim exec {flags} {} probe", bundle.id))?.parse()?;
            assert_eq!(report.var("CUDA_VISIBLE_DEVICES"), Some(expected));
            assert_eq!(discoveries(), before);
            anyhow::Ok(())
        };
        let gpus = Pairs4.machine().gpus;
        let by_uuid = format!("{},{}", gpus[2].uuid, gpus[3].uuid);
        assert_exec_lists("", "2,3")?;

        let config = sysfs(&gpus[0], "config");
        let healthy = fs::read(&config)?;
        write(&config, [0xff; 64])?;
        assert_exec_lists("", &by_uuid)?;
        assert_exec_lists("--env CUDA_VISIBLE_DEVICES=1", &gpus[3].uuid)?;
        write(&config, healthy)?;
        assert_exec_lists("", "2,3")?;

        // Only NVML knows of this failure.
        describe(Pairs4, |gpus| gpus[0].lost = true)?;
        assert_has(&doctor("driver")?, "fault");
        assert_exec_lists("", &by_uuid)?;

        // The host has accepted the loss, but the container's ordinals are from before it.
        describe(Pairs4, |gpus| drop(gpus.remove(0)))?;
        run(&format!("rm -r /proc/driver/nvidia/gpus/{}", gpus[0].pci))?;
        run("gpushimctl discover")?;
        assert_exec_lists("", &by_uuid)
    });
}

#[test]
fn a_sleeping_gpu_is_not_woken_to_be_checked() {
    on_host(Pairs4, || {
        let gpu = &Pairs4.machine().gpus[1];
        write(sysfs(gpu, "power/control"), "auto\n")?;
        write(sysfs(gpu, "power/runtime_status"), "suspended\n")?;
        write(sysfs(gpu, "config"), [0xff; 64])?;
        assert_eq!(asking("gpus=1")?.probe()?.cuda, uuids(Pairs4, &[1]));
        write(sysfs(gpu, "power/runtime_status"), "active\n")?;
        assert_refused(&asking("gpus=1")?, "fallen off the bus")
    });
}

#[test]
fn a_gpu_that_the_kernel_removes_shifts_no_index_until_root_discovers() {
    on_host(Pairs4, || {
        asking("gpus=all")?.run()?;
        let pci = Pairs4.machine().gpus.remove(1).pci;
        describe(Pairs4, |gpus| drop(gpus.remove(1)))?;
        for dir in
            ["/proc/driver/nvidia/gpus", "/sys/bus/pci/drivers/nvidia", "/sys/bus/pci/devices"]
        {
            run(&format!("rm -r {dir}/{pci}"))?;
        }
        assert_gpu_1_is_failed("0000:3b:00.0 has disappeared")?;
        assert_refused(&asking("gpus=2")?, "has disappeared")?;

        // A GPU that is passed to a virtual machine has another driver.
        write(format!("/sys/bus/pci/devices/{pci}/driver/new_id"), "")?;
        assert_eq!(asking("gpus=2")?.probe()?.cuda, uuids(Pairs4, &[3]));
        run(&format!("rm -r /sys/bus/pci/devices/{pci}"))?;
        run("gpushimctl discover")?;
        assert_eq!(asking("gpus=2")?.probe()?.cuda, uuids(Pairs4, &[3]));
        Ok(())
    });
}

#[test]
fn a_gpu_that_only_nvml_knows_to_be_lost_is_refused_once_doctor_has_run() {
    on_host(Pairs4, || {
        asking("gpus=all")?.run()?;
        describe(Pairs4, |gpus| gpus[1].lost = true)?;
        assert_has(&doctor("driver")?, "fault: NVML cannot read GPU 1");
        assert_gpu_1_is_failed("NVML cannot read GPU 1")?;

        describe(Pairs4, |_| {})?;
        let_time_pass(MINUTE)?;
        assert_eq!(asking("gpus=1")?.probe()?.cuda, uuids(Pairs4, &[1]));

        describe(Pairs4, |gpus| gpus.iter_mut().for_each(|gpu| gpu.lost = true))?;
        assert_has(&doctor("driver")?, "fault");
        assert_refused(&asking("gpus=0")?, "NVML cannot read GPU")
    });
}

#[test]
fn a_users_doctor_overrules_roots_cache_for_that_user() {
    on_host(Pairs4, || {
        let user = User::add()?;
        run("gpushimctl discover")?;
        describe(Pairs4, |gpus| gpus[1].lost = true)?;
        assert_has(&finding(user.command("gpushimctl doctor"), "driver")?, "cannot read GPU 1");
        assert_has(&user.command("gpushimctl explain --gpus 1").fail()?, "cannot read GPU 1");
        Ok(())
    });
}

#[test]
fn a_lost_gpu_is_refused_after_an_hour_and_beside_peers_after_ten_minutes() {
    on_host(Pairs4, || {
        let discoveries = count_discoveries()?;
        for (request, lifetime) in [("gpus=2", 60 * MINUTE), ("gpus=2 peers=nvlink", 10 * MINUTE)] {
            describe(Pairs4, |_| {})?;
            run("gpushimctl discover")?;
            let before = discoveries();
            let_time_pass(lifetime - 2 * MINUTE)?;
            asking(request)?.run()?;
            assert_eq!(discoveries(), before, "{request}");
            describe(Pairs4, |gpus| gpus[1].lost = true)?;
            let_time_pass(2 * MINUTE)?;
            assert_refused(&asking(request)?, "NVML cannot read GPU 1")?;
            assert_refused(&asking("gpus=2")?, "NVML cannot read GPU 1")?;
            assert_eq!(discoveries(), before + 1, "{request}");
        }
        Ok(())
    });
}

#[test]
fn a_gpu_that_nvml_leaves_out_is_a_failure() {
    on_host(Pairs4, || {
        describe(Pairs4, |gpus| drop(gpus.remove(1)))?;
        assert_gpu_1_is_failed("NVML leaves out the GPU at 0000:3b:00.0")
    });
}

#[test]
fn links_that_come_up_after_the_first_discovery_give_peers() {
    on_host(Pairs4, || {
        let ways: [fn(&mut Vec<Gpu>); 2] = [
            |gpus| take_links_down(gpus),
            |gpus| gpus.iter_mut().for_each(|gpu| gpu.links.clear()),
        ];
        for take_down in ways {
            describe(Pairs4, take_down)?;
            run("rm -rf /run/gpushim")?;
            assert_has(&warnings("gpus=0 peers=nvlink")?, "no other GPU is linked");
            describe(Pairs4, |_| {})?;
            let report = asking("gpus=0 peers=nvlink")?.probe()?;
            assert_eq!((report.gpu_minors(), report.cuda), (vec![0, 1], uuids(Pairs4, &[0])));
        }
        Ok(())
    });
}

#[test]
fn links_that_stay_down_keep_nvml_out_of_the_usual_start() {
    on_host(Pairs4, || {
        let discoveries = count_discoveries()?;
        describe(Pairs4, |gpus| take_links_down(gpus))?;
        for _ in 0..2 {
            asking("gpus=0")?.run()?;
        }
        assert_eq!(discoveries(), 1);
        let_time_pass(5 * MINUTE)?;
        for _ in 0..3 {
            asking("gpus=0 peers=nvlink")?.run()?;
        }
        assert_eq!(discoveries(), 2);
        Ok(())
    });
}

#[test]
fn links_that_go_down_are_named_by_doctor_and_by_a_start_with_peers() {
    on_host(Nvswitch8, || {
        assert_eq!(doctor("nvlink")?, "ok: 8 GPUs are linked by NVSwitch");
        describe(Nvswitch8, |gpus| take_links_down(&mut gpus[3..4]))?;
        let_time_pass(10 * MINUTE)?;
        assert_has(&warnings("gpus=0 peers=nvlink")?, "GPU 3 has 0 of 12");
        let minors = asking("gpus=0 peers=nvlink")?.probe()?.gpu_minors();
        assert_eq!(minors, [0, 2, 3, 4, 5, 6, 7]);

        describe(Nvswitch8, |gpus| gpus[5].links[0] = "down".into())?;
        assert_eq!(doctor("nvlink")?, "warning: NVLinks are down: GPU 5 has 11 of 12");
        Ok(())
    });
}

#[test]
fn a_fabric_that_is_not_ready_is_reported_until_it_is() {
    on_host(Nvswitch8, || {
        let set_state = |state| {
            describe(Nvswitch8, |gpus| gpus.iter_mut().for_each(|g| g.fabric_state = state))
        };
        set_state(IN_PROGRESS)?;
        assert_has(&warnings("gpus=0")?, "has not joined its NVSwitch fabric");
        set_state(COMPLETED)?;
        assert_eq!(warnings("gpus=0")?, "");

        // GPUs before Hopper have no fabric state, and only their links show it.
        write("/proc/driver/nvidia-nvswitch/devices/0000:c4:00.0/information", "")?;
        describe(Nvswitch8, |gpus| take_links_down(gpus))?;
        assert_has(&doctor("nvlink")?, "fault: no GPU's NVLink to an NVSwitch is up");
        let_time_pass(30 * MINUTE)?;
        assert_has(&warnings("gpus=0")?, "nvidia-fabricmanager");
        describe(Nvswitch8, |_| {})?;
        write("/run/nvidia-fabricmanager/nv-fabricmanager.pid", "1")?;
        assert_eq!(asking("gpus=0 peers=nvlink")?.probe()?.gpu_minors().len(), 8);
        Ok(())
    });
}

#[test]
fn an_nvidia_gpu_whose_module_is_not_loaded_comes_before_an_integrated_amd_gpu() {
    on_host(Pairs4, || {
        let amd_gpus = vec![Amd4.machine().amd_gpus.remove(0)];
        fs::remove_dir_all("/sys/class/drm")?;
        host::amd::build(&Machine { amd_gpus, ..Machine::default() })?;
        let gpu = &Pairs4.machine().gpus[0];
        write(sysfs(gpu, "vendor"), "0x10de\n")?;
        write(sysfs(gpu, "class"), "0x030200\n")?;
        run("mv /proc/driver/nvidia/version /run")?;
        assert_refused(&asking("gpus=0")?, "no NVIDIA driver is loaded")?;

        // A card that serves a virtual machine is not the host's to use.
        write(sysfs(gpu, "driver/new_id"), "")?;
        assert!(asking("gpus=0")?.probe()?.drm.contains(&"/dev/kfd".into()));
        fs::remove_dir_all(sysfs(gpu, "driver"))?;

        let load = "#!/bin/sh\n/bin/mv /run/version /proc/driver/nvidia";
        write_program("/usr/bin/nvidia-modprobe", load)?;
        assert_eq!(asking("gpus=0")?.probe()?.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}
