//! Finding the driver with no setting, wherever hosts keep it.

use std::env::consts::ARCH;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use gpushim_integration::host::debian_driver;
use gpushim_integration::kubernetes::CHECKPOINT;

use crate::support::*;

const GKE: &str = "/home/kubernetes/bin/nvidia";
const OPERATOR: &str = "/run/nvidia/driver";
const OLD_VERSION: &str = "535.183.01";

fn load_module() -> Result<()> {
    driver::load_module(&Pairs4.machine(), driver::VERSION, driver::UVM_MAJOR)
}

/// Installs a driver in `lib64`, `bin`, `share`, `etc` and `firmware` below `prefix`.
fn install_in(prefix: impl AsRef<Path>, version: &str) -> Result<()> {
    let root = scratch_dir("driver")?;
    driver::install_files(&Pairs4.machine(), version, &root)?;
    fs::rename(driver::library_dir(&root), root.join("lib64"))?;
    fs::create_dir_all(&prefix)?;
    let parts = ["lib64", "usr/bin", "usr/share", "etc", "usr/lib/firmware"];
    command("mv").args(parts.map(|part| root.join(part))).arg(prefix.as_ref()).succeed().map(drop)
}

fn install_as_gke() -> Result<()> {
    overlay("/home", "/home")?;
    install_in(GKE, driver::VERSION)?;
    run(&format!("mv {GKE}/share/vulkan {GKE}"))?;
    load_module()
}

/// Checks that a container gets the loaded driver's libraries, programs, vendor files and firmware.
fn assert_whole_driver() -> Result<()> {
    let script = format!(
        "nvidia-smi && ldconfig -p && cat /etc/vulkan/icd.d/* /etc/OpenCL/vendors/* \
         /usr/share/glvnd/egl_vendor.d/* /lib/firmware/nvidia/{}/gsp* >/dev/null && probe",
        driver::VERSION
    );
    let output = asking("gpus=1")?.script(&script)?.run()?;
    for part in [driver::VERSION, "libnvcuvid.so.1", "libnvidia-egl-gbm.so.1", "libvdpau_nvidia"] {
        assert_has(&output, part);
    }
    assert!(!output.contains(OLD_VERSION), "{output}");
    assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
    assert_eq!(missing_files()?, [""; 0]);
    Ok(())
}

/// Returns the warnings of `doctor`'s check of the driver's files, after a new discovery.
fn missing_files() -> Result<Vec<String>> {
    run("gpushimctl discover")?;
    let output = command("gpushimctl doctor --json").output()?;
    let mut findings: Vec<Value> = serde_json::from_slice(&output.stdout)?;
    findings.retain(|finding| finding["check"] == "files");
    assert!(!findings.is_empty(), "the files were not checked");
    findings.retain(|finding| finding["status"] == "warning");
    Ok(findings.iter().map(|finding| finding["finding"].to_string()).collect())
}

#[test]
fn programs_and_vendor_files_are_found_beside_libraries_that_ld_so_conf_names() {
    on_host(Plain, || {
        install_in("/opt/gpu", driver::VERSION)?;
        load_module()?;
        write("/etc/ld.so.conf.d/gpu.conf", "/opt/gpu/lib64\n")?;
        run("ldconfig")?;
        assert_whole_driver()?;

        run("chown 1000 /opt/gpu/bin")?;
        assert_has(&missing_files()?.concat(), "nvidia-smi was not found");
        asking("gpus=1")?.script("! which nvidia-smi")?.run().map(drop)
    });
}

#[test]
fn the_loaded_driver_in_usr_local_nvidia_wins_over_one_left_in_usr() {
    on_host(Plain, || {
        install_in("/usr/local/nvidia", driver::VERSION)?;
        load_module()?;
        assert_whole_driver()?;
        driver::install_files(&Pairs4.machine(), OLD_VERSION, Path::new("/"))?;
        write_program("/usr/bin/nvidia-smi", "#!/bin/sh\nexit 1")?;
        run("ldconfig")?;
        assert_whole_driver()
    });
}

#[test]
fn a_prefix_that_another_user_can_change_is_not_used() {
    on_host(Plain, || {
        install_in("/opt/gpu", driver::VERSION)?;
        link("/opt/gpu", "/opt/links/current")?;
        link("../../opt/links/current", "/usr/local/nvidia")?;
        load_module()?;
        let nvml = format!("/opt/gpu/lib64/libnvidia-ml.so.{}", driver::VERSION);
        for (change, undo, path, cause) in [
            ("chown 1000", "chown 0", "/opt/gpu", "/opt/gpu does not belong to root"),
            ("chown 1000", "chown 0", &nvml, "does not belong to root"),
            ("chmod g+w", "chmod g-w", "/opt/gpu/lib64", "can write /opt/gpu/lib64"),
            ("chmod o+w", "chmod o-w", "/opt/links", "can write /opt/links"),
        ] {
            run(&format!("{change} {path}"))?;
            assert_refused(&asking("gpus=1")?, cause)?;
            assert_has(&String::from_utf8(command("gpushimctl doctor").output()?.stdout)?, cause);
            run(&format!("{undo} {path}"))?;
        }
        run("chown -R 1000 /opt/gpu")?;
        configure("driver_root = '/opt/gpu'")?;
        assert_refused(&asking("gpus=1")?, "/opt/gpu does not belong to root")?;
        run("chown -R 0 /opt/gpu")?;
        assert_whole_driver()
    });
}

#[test]
fn a_rootless_caller_takes_a_prefix_from_roots_discovery() {
    on_host(Plain, || {
        install_in("/usr/local/nvidia", driver::VERSION)?;
        load_module()?;
        write("/run/user/1000/.keep", "")?;
        run("chown 1000 /run/user/1000")?;
        let list = "env XDG_RUNTIME_DIR=/run/user/1000 setpriv --reuid 1000 --regid 1000 \
                    --clear-groups unshare --map-root-user gpushimctl list";
        assert_has(&command(list).fail()?, "run `sudo gpushimctl discover`");
        run("gpushimctl discover")?;
        assert_has(&run(list)?, &Pairs4.machine().gpus[0].uuid);
        Ok(())
    });
}

#[test]
fn nothing_outside_a_driver_root_that_is_set_is_used() {
    on_host(Plain, || {
        install_in("/usr/local/nvidia", driver::VERSION)?;
        driver::install_files(&Pairs4.machine(), driver::VERSION, Path::new(OPERATOR))?;
        load_module()?;
        fs::create_dir("/opt/empty")?;
        configure("driver_root = '/opt/empty'")?;
        assert_refused(&asking("gpus=1")?, "is not under /opt/empty")
    });
}

#[test]
fn gkes_driver_is_found() {
    on_host(Plain, || {
        install_as_gke()?;
        assert_whole_driver()
    });
}

#[test]
fn a_cuda_image_starts_where_gkes_plugin_has_mounted_the_driver() {
    on_host(Plain, || {
        install_as_gke()?;
        let node = format!("nvidia{}", Pairs4.machine().gpus[2].minor);
        let entry = json!({ "PodUID": "uid-1", "ContainerName": "main", "ResourceName": "nvidia.com/gpu", "DeviceIDs": { "-1": [node] } });
        write(CHECKPOINT, json!({ "Data": { "PodDeviceEntries": [entry] } }).to_string())?;
        let pod = asking("")?;
        for (key, value) in
            [("sandbox-uid", "uid-1"), ("sandbox-namespace", "web"), ("container-name", "main")]
        {
            pod.annotate(&format!("io.kubernetes.cri.{key}"), value)?;
        }
        for name in [&node, "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] {
            add_device(&pod, &format!("/dev/{name}"), true)?;
        }
        for (dir, at) in [("", "/usr/local/nvidia"), ("vulkan/icd.d", "/etc/vulkan/icd.d")] {
            let source = Path::new(GKE).join(dir);
            let mount = json!({ "source": source, "destination": at, "options": ["rbind", "ro"] });
            pod.push("/mounts", mount)?;
        }
        pod.env("NVIDIA_VISIBLE_DEVICES=all")?.env("LD_LIBRARY_PATH=/usr/local/nvidia/lib64")?;
        assert_eq!(pod.script("nvidia-smi && probe")?.probe()?.cuda, uuids(Pairs4, &[2]));
        Ok(())
    });
}

#[test]
fn nixoss_driver_is_found_through_its_links_into_the_store() {
    on_host(Plain, || {
        // A simulated host shares its top directory with the real machine, so it cannot have /nix.
        let store = Path::new("/var/nix/store");
        let [out, bin, egl, drivers, system] = [
            "a-nvidia-x11",
            "b-nvidia-x11-bin",
            "c-egl-gbm",
            "d-graphics-drivers",
            "e-system-path",
        ]
        .map(|name| store.join(name));
        install_in(&out, driver::VERSION)?;
        fs::rename(out.join("lib64"), out.join("lib"))?;
        for dir in [&bin, &egl.join("lib"), &drivers, &system] {
            fs::create_dir_all(dir)?;
        }
        fs::rename(out.join("bin"), bin.join("origBin"))?;
        write_program(bin.join("bin/nvidia-smi"), "#!/nix/store/f-glibc/lib/ld.so")?;
        for name in ["lib/libnvidia-egl-gbm.so.1", "lib/libnvidia-egl-gbm.so.1.1.2"] {
            fs::rename(out.join(name), egl.join(name))?;
        }
        for (package, profile) in [(&out, &drivers), (&egl, &drivers), (&bin, &system)] {
            command("cp -RsT").arg(package).arg(profile).succeed()?;
        }
        link(&drivers, "/run/opengl-driver")?;
        link(&system, store.join("g-nixos-system/sw"))?;
        link(store.join("g-nixos-system"), "/run/current-system")?;
        command("chmod 1775").arg(store).succeed()?;
        load_module()?;
        assert_whole_driver()
    });
}

#[test]
fn the_operators_root_is_used_while_it_alone_has_the_loaded_driver() {
    on_host(Plain, || {
        let (machine, root) = (Pairs4.machine(), Path::new(OPERATOR));
        driver::install_files(&machine, OLD_VERSION, Path::new("/"))?;
        driver::install_files(&machine, driver::VERSION, root)?;
        load_module()?;
        link("usr/lib", root.join("lib"))?;
        for stem in ["libcuda", "libnvidia-ml"] {
            let file = format!("{stem}.so.{}", driver::VERSION);
            let soname = driver::library_dir(root).join(format!("{stem}.so.1"));
            link(driver::library_dir(Path::new("/")).join(file), soname)?;
        }
        fs::create_dir(root.join("dev"))?;
        // NVML itself opens the device nodes in /dev, and creates all but those of nvidia-uvm.
        command("sh -c").arg(format!("cp -a /dev/nvidia* {OPERATOR}/dev")).succeed()?;
        run("rm /dev/nvidia-uvm /dev/nvidia-uvm-tools")?;
        fs::create_dir_all(root.join("run/nvidia-persistenced"))?;
        let _daemon = UnixListener::bind(root.join("run/nvidia-persistenced/socket"))?;

        run("chmod o+w /run/nvidia")?;
        assert_refused(&asking("gpus=1")?, "can write /run/nvidia")?;
        run("chmod o-w /run/nvidia")?;
        assert_whole_driver()?;
        let has_socket = || asking("gpus=1")?.script("ls /run/nvidia-persistenced/socket")?.run();
        has_socket()?;
        assert!(!Path::new("/dev/nvidia-uvm").exists());

        driver::load_module(&machine, OLD_VERSION, driver::UVM_MAJOR)?;
        assert_has(&asking("gpus=1")?.script("nvidia-smi")?.run()?, OLD_VERSION);
        assert!(has_socket().is_err());
        Ok(())
    });
}

#[test]
fn doctor_names_each_missing_part_and_accepts_a_compute_only_driver() {
    on_host(Pairs4, || {
        let library = |stem: &str| {
            driver::library_dir(Path::new("/")).join(format!("{stem}.so.{}", driver::VERSION))
        };
        for (file, its_library, named) in [
            ("/usr/share/vulkan/icd.d/nvidia_icd.json", "libGLX_nvidia", "Vulkan"),
            ("/usr/share/glvnd/egl_vendor.d/10_nvidia.json", "libEGL_nvidia", "EGL"),
            ("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl", "OpenCL"),
        ] {
            fs::remove_file(file)?;
            assert_has(&missing_files()?.concat(), named);
            fs::remove_file(library(its_library))?;
            assert_eq!(missing_files()?, [""; 0]);
        }
        for (file, named) in [
            (PathBuf::from("/usr/bin/nvidia-smi"), "nvidia-smi"),
            (library("libnvidia-ptxjitcompiler"), "PTX"),
        ] {
            fs::remove_file(file)?;
            assert_has(&missing_files()?.concat(), named);
        }
        Ok(())
    });
}

/// This C program loads each library that it is given, and prints the version of CUDA's API.
const LOAD_LIBRARIES: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char **names) {
        int version = 0;
        for (int i = 1; i < count; i++)
            if (!dlopen(names[i], RTLD_NOW)) return puts(dlerror()), 1;
        ((int (*)(int *)) dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuDriverGetVersion"))(&version);
        printf("CUDA %d\n", version);
    }"#;

#[test]
fn nvidias_real_userland_loads_from_behind_debians_alternatives() {
    on_host(Plain, || {
        let version = debian_driver::install(&Pairs4.machine())?;
        let image = image::small()?;
        image::compile("gcc", LOAD_LIBRARIES, &image.join("usr/bin/load"))?;
        for name in ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"] {
            let path = format!("lib/{ARCH}-linux-gnu/{name}");
            copy_program(Path::new("/").join(&path), image.join(&path))?;
        }
        let in_container = |script: &str| Bundle::new(&image)?.ask("gpus=0")?.script(script)?.run();

        let loaded = in_container(&format!(
            "load libcuda.so.1 libcuda.so libnvcuvid.so.1 libnvidia-encode.so.1 \
             libnvidia-ptxjitcompiler.so.1 libEGL_nvidia.so.0 libnvidia-eglcore.so.{version} \
             $(cat /etc/OpenCL/vendors/nvidia.icd)"
        ))?;
        assert_eq!(loaded, "CUDA 12020\n");
        let egl_file = "/usr/share/glvnd/egl_vendor.d/10_nvidia.json";
        assert_has(&in_container("nvidia-smi --help")?, "NVIDIA System Management Interface");
        for (inside, on_host) in [
            ("/usr/bin/nvidia-smi", "/usr/lib/nvidia/current/nvidia-smi"),
            ("/etc/vulkan/icd.d/nvidia_icd.json", "/usr/share/vulkan/icd.d/nvidia_icd.json"),
            (egl_file, egl_file),
        ] {
            let sum = run(&format!("md5sum {on_host}"))?;
            assert_eq!(in_container(&format!("md5sum {inside}"))?[..32], sum[..32], "{inside}");
        }
        assert_eq!(missing_files()?, [""; 0]);
        Ok(())
    });
}
