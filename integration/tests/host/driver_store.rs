//! The host's stored copy of the driver.

use std::os::unix::fs::MetadataExt;

use gpushim_integration::docker::IMAGE;
use gpushim_integration::podman::{self, podman};

use crate::kills::{RENAMES, kill_at_each};
use crate::support::*;

const DRIVERS: &str = "/var/lib/gpushim/drivers";
const NEXT_VERSION: &str = "580.65.06";
const USES_DRIVER: &str = "nvidia-smi && cat /usr/share/nvidia/nvoptix.bin && echo && probe";

/// Starts a container, which must have every part of this version. Returns whether the driver came from
/// the stored copy.
fn start_with(version: &str) -> Result<bool> {
    let bundle = asking("gpus=1")?;
    let output = bundle.script(USES_DRIVER)?.run()?;
    assert_has(&output, &format!("Driver Version: {version}"));
    assert_has(&output, &format!("\n{version}\n"));
    let report: Report = output.parse()?;
    assert_eq!((report.cuda, report.cuda_driver), (uuids(Pairs4, &[1]), version[..3].parse().ok()));
    let is_stored = bundle.config()?["mounts"].to_string().contains(DRIVERS);
    bundle.remove().map(|()| is_stored)
}

fn forget_the_driver() -> Result<()> {
    run("rm -rf /run/gpushim /var/lib/gpushim/drivers").map(drop)
}

#[test]
fn containers_keep_the_loaded_driver_through_a_package_upgrade() {
    on_host(Pairs4, || {
        let old = asking("gpus=0")?;
        old.script("sleep 600")?.start("gpushim")?;

        driver::install_files(&Pairs4.machine(), NEXT_VERSION, Path::new("/"))?;
        for _old_files_are_gone in [false, true] {
            assert!(start_with(driver::VERSION)?);
            let doctor = command("gpushimctl doctor").output()?;
            assert_has(&String::from_utf8(doctor.stdout)?, "a reboot is due");
            run(&format!(
                "find /usr/lib -xdev -name *{} -prune -exec rm -r {{}} +",
                driver::VERSION
            ))?;
            run("ldconfig")?;
        }

        driver::load_module(&Pairs4.machine(), NEXT_VERSION, driver::UVM_MAJOR)?;
        assert!(start_with(NEXT_VERSION)?);
        assert_eq!(names(DRIVERS), [driver::VERSION, NEXT_VERSION]);
        let report: Report = run(&format!("gpushim exec {} probe", old.id))?.parse()?;
        assert_eq!(report.cuda_driver, Some(570));
        run(&format!("gpushim delete --force {}", old.id))?;
        assert_eq!(names(DRIVERS), [NEXT_VERSION]);
        Ok(())
    });
}

#[test]
fn a_file_that_the_host_loses_stops_no_start() {
    on_host(Pairs4, || {
        let firmware = format!("/usr/lib/firmware/nvidia/{}/gsp_ga10x.bin", driver::VERSION);
        assert!(start_with(driver::VERSION)?);
        fs::remove_file("/usr/share/glvnd/egl_vendor.d/10_nvidia.json")?;
        assert!(start_with(driver::VERSION)?);

        mount("tmpfs", "/var/lib/gpushim", "mode=700")?;
        for file in [&*firmware, "/etc/OpenCL/vendors/nvidia.icd", "/usr/bin/nvidia-imex"] {
            assert!(!start_with(driver::VERSION)?);
            fs::remove_file(file)?;
        }
        assert!(!start_with(driver::VERSION)?);
        Ok(())
    });
}

#[test]
fn a_changed_vendor_file_arrives_at_once_and_a_changed_program_after_discover() {
    on_host(Pairs4, || {
        let read = |path: &str| asking("gpus=1")?.script(&format!("cat {path}"))?.run();
        let (vendor_file, program) = ("/etc/OpenCL/vendors/nvidia.icd", "/usr/bin/nvidia-imex");
        start_with(driver::VERSION)?;
        write(vendor_file, "libother.so\n")?;
        write_program(program, "the next version's")?;
        assert_eq!([read(vendor_file)?, read(program)?], ["libother.so\n", ""]);
        run("gpushimctl discover")?;
        assert_eq!(read(program)?, "the next version's");
        Ok(())
    });
}

#[test]
fn fifty_first_starts_store_the_driver_once() {
    on_host(Pairs4, || {
        let image = image::small()?;
        let logs = at_once(50, || {
            let bundle = Bundle::new(&image)?;
            let output = bundle
                .ask("gpus=1")?
                .command("gpushim run")
                .env("GPUSHIM_LOG", "debug")
                .output()?;
            assert_eq!(
                String::from_utf8(output.stdout)?.parse::<Report>()?.cuda,
                uuids(Pairs4, &[1])
            );
            assert_has(&bundle.config()?["mounts"].to_string(), DRIVERS);
            Ok(String::from_utf8(output.stderr)?)
        });
        let logs = logs.into_iter().collect::<Result<String>>()?;
        assert_eq!(logs.matches("storing driver").count(), 1);
        Ok(())
    });
}

#[test]
fn a_start_that_is_killed_while_it_stores_the_driver_leaves_nothing_half_built() {
    on_host(Pairs4, || {
        start_with(driver::VERSION)?;
        let (whole, shim) = (tree(DRIVERS.as_ref())?, shim_for("true")?);
        let files = |tree: Vec<String>| {
            tree.into_iter().filter(|line| !line.contains(" d ")).collect::<Vec<_>>()
        };
        for calls in [RENAMES, "/^symlink"] {
            kill_at_each(calls, (0..).map(|power| 3usize.pow(power)), |killer| {
                forget_the_driver()?;
                asking("gpus=1")?.command(&format!("{killer} {shim} create")).output()?;
                assert!(start_with(driver::VERSION)?, "{killer}");
                assert_eq!(files(tree(DRIVERS.as_ref())?), files(whole.clone()), "{killer}");
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_full_or_noexec_disk_gets_no_copy_and_the_container_gets_binds() {
    on_host(Pairs4, || {
        for options in ["size=256k", "noexec"] {
            forget_the_driver()?;
            fs::create_dir_all("/var/lib/gpushim")?;
            run(&format!("mount -t tmpfs -o mode=755,{options} tmpfs /var/lib/gpushim"))?;
            assert!(!start_with(driver::VERSION)?, "{options}");
            assert_eq!(names("/var/lib/gpushim"), [""; 0], "{options}");
            run("umount /var/lib/gpushim")?;
        }
        run("gpushimctl discover")?;
        assert!(start_with(driver::VERSION)?);
        Ok(())
    });
}

#[test]
fn a_copy_that_is_damaged_or_removed_is_made_again() {
    on_host(Pairs4, || {
        let cuda = format!("{DRIVERS}/{0}/files/libcuda.so.{0}", driver::VERSION);
        let link = format!("{DRIVERS}/{}/lib/libcuda.so.1", driver::VERSION);
        for path in [&*cuda, &link, "/var/lib/gpushim"] {
            start_with(driver::VERSION)?;
            run(&format!("rm -r {path}"))?;
            assert!(start_with(driver::VERSION)?, "{path}");
        }
        Ok(())
    });
}

#[test]
fn libraries_on_the_same_filesystem_take_no_room() {
    on_host(Plain, || {
        mount("tmpfs", "/var/lib", "mode=755")?;
        driver::install_files(&Pairs4.machine(), driver::VERSION, "/var/lib/nvidia".as_ref())?;
        driver::load_module(&Pairs4.machine(), driver::VERSION, driver::UVM_MAJOR)?;
        configure("driver_root = '/var/lib/nvidia'")?;
        assert!(start_with(driver::VERSION)?);
        let links = |path: &str| {
            fs::metadata(format!("{DRIVERS}/{}/{path}", driver::VERSION)).map(|file| file.nlink())
        };
        assert_eq!(links(&format!("files/libcuda.so.{}", driver::VERSION))?, 2);
        // An upgrade may overwrite a program in place.
        assert_eq!(links("bin/nvidia-smi")?, 1);
        Ok(())
    });
}

#[test]
fn only_root_stores_the_driver_and_only_for_a_start_or_discover() {
    on_host(Pairs4, || {
        let user = User::add()?;
        podman::install(&image::small()?, Some(&user))?;
        let mounts_store = || {
            let words = format!(
                "--runtime /usr/local/bin/gpushim run --rm --annotation gpushim/gpus=1 {IMAGE} sh -c"
            );
            let output = podman(Some(&user), &words)
                .arg("cat /proc/mounts /proc/self/mountinfo; probe")
                .succeed()?;
            assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
            anyhow::Ok(output.contains("gpushim/drivers"))
        };
        assert!(!mounts_store()?);
        assert_eq!(run("find /var/home /run/user -type f -size +0 -name libcuda*")?, "");
        for words in ["list", "doctor", "explain --gpus 1", "topo", "labels"] {
            command(&format!("gpushimctl {words}")).output()?;
            assert!(!Path::new(DRIVERS).exists(), "{words}");
        }
        run("gpushimctl discover")?;
        assert!(mounts_store()?);
        Ok(())
    });
}

#[test]
fn the_copy_takes_nothing_from_an_upgrade_that_is_under_way() {
    on_host(Pairs4, || {
        start_with(driver::VERSION)?;
        let next = scratch_dir("next")?;
        driver::install_files(&Pairs4.machine(), NEXT_VERSION, &next)?;
        // The links by soname are the last to change.
        command("find").arg(&next).args(["-type", "l", "-delete"]).succeed()?;
        command("cp -R --remove-destination").arg(next.join("usr")).arg("/").succeed()?;
        run("gpushimctl discover")?;
        assert!(start_with(driver::VERSION)?);
        Ok(())
    });
}

#[test]
fn a_library_with_a_version_of_its_own_is_upgraded_at_once() {
    on_host(Pairs4, || {
        start_with(driver::VERSION)?;
        let path = |version: &str| {
            driver::library_dir("/".as_ref()).join(format!("libnvidia-egl-wayland.so.{version}"))
        };
        fs::rename(path("1.1.18"), path("1.1.19"))?;
        link("libnvidia-egl-wayland.so.1.1.19", path("1"))?;
        let target =
            asking("gpus=1")?.script(&format!("readlink -f {}", path("1").display()))?.run()?;
        assert!(target.ends_with(".1.1.19\n"), "{target}");
        Ok(())
    });
}
