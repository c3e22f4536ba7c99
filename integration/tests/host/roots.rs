//! What is written to each kind of root filesystem, and what stays there.

use std::path::PathBuf;

use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::isolate::on_real_path;
use gpushim_integration::podman::{self, podman};
use gpushim_integration::toolkit;

use crate::support::*;

const GPU: &str = "--env NVIDIA_VISIBLE_DEVICES=1";
const USES_DRIVER: &str = "nvidia-smi && probe";

/// Returns each path below `dir` with its kind, mode and link target, and each file's checksum.
fn contents(dir: &Path) -> Result<String> {
    // A cache that gpushim has taken its entries out of lists the same libraries, in other bytes.
    let script = "(find . -printf '%P %y %m %l\\n'; find . -type f ! -name ld.so.cache -exec md5sum {} +; \
                  ldconfig -p -C etc/ld.so.cache | grep '=>') | sort";
    command("sh -c").arg(script).current_dir(dir).succeed()
}

/// Makes an image in which the runtime needs to create no mount point.
fn users_root() -> Result<PathBuf> {
    let root = image::small()?;
    let script =
        "mkdir dev proc sys run var var/tmp; cd etc; touch hosts hostname resolv.conf mtab";
    command("sh -ec").arg(script).current_dir(&root).succeed().map(|_| root)
}

fn on_root(root: &Path, requests: &str) -> Result<Bundle> {
    let bundle = asking(requests)?;
    bundle.edit(|config| config["root"]["path"] = json!(root))?;
    Ok(bundle)
}

fn drop_mounts_below(bundle: &Bundle, dir: &str) -> Result<()> {
    let is_kept =
        |mount: &Value| !mount["destination"].as_str().is_some_and(|path| path.starts_with(dir));
    bundle.edit(|config| config["mounts"].as_array_mut().expect("a list").retain(is_kept)).map(drop)
}

#[track_caller]
fn assert_driver(output: &str) -> Result<()> {
    assert_has(output, "GPU 0: NVIDIA A40");
    assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
    Ok(())
}

/// Unpacks the files of a Docker image or of a stopped container.
fn export(container: &str) -> Result<PathBuf> {
    let dir = scratch_dir("export")?;
    docker(&format!("export --output /run/export.tar {container}")).succeed()?;
    command("tar -xf /run/export.tar -C").arg(&dir).succeed().map(|_| dir)
}

#[test]
fn a_stopped_docker_container_and_a_build_keep_nothing_of_the_driver() {
    on_host(Pairs4, || {
        write("/run/nvidia-persistenced/socket", "")?;
        docker::configure()?;
        run("gpushimctl install docker --default")?;
        docker::start_as_configured(&image::small()?)?;
        let files_after = |runtime: &str, script: &str| {
            let id = docker(&format!("create --runtime {runtime} {GPU} {IMAGE} sh -c"))
                .arg(script)
                .succeed()?;
            docker(&format!("start --attach {id}")).output()?;
            let diff = docker(&format!("diff {id}")).succeed()?;
            let added: Vec<_> =
                diff.lines().filter(|line| !line.starts_with('C')).map(String::from).collect();
            anyhow::Ok((added, contents(&export(&id)?)?))
        };
        let registers = "mkdir -p /etc/OpenCL/vendors; echo libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd";
        for script in [
            registers,
            "true",
            "ldconfig",
            "mkdir -p /usr/lib; echo mine >/usr/lib/mine; kill -9 $$",
        ] {
            assert_eq!(files_after("gpushim", script)?, files_after("runc", script)?, "{script}");
        }

        docker(&format!("run --name plain --runtime gpushim {GPU} {IMAGE} true")).succeed()?;
        let diff = docker("diff plain").succeed()?;
        assert!(!diff.contains("ld.so.cache"), "{diff}");

        let context = scratch_dir("context")?;
        let build = |gpus: &str, check: &str| {
            let steps = format!(
                "FROM {IMAGE}\nENV NVIDIA_VISIBLE_DEVICES={gpus}\nRUN {check} nvidia-smi && echo a >/a\nRUN ldconfig\n"
            );
            write(context.join("Dockerfile"), steps)?;
            let id = docker("build --quiet --network none")
                .arg(&context)
                .env("DOCKER_BUILDKIT", "0")
                .succeed()?;
            contents(&export(&docker(&format!("create {id} true")).succeed()?)?)
        };
        assert_eq!(build("all", "")?, build("void", "!")?);
        Ok(())
    });
}

/// Returns the files of a container that is still running, as `docker commit` takes them.
fn committed_while_running() -> Result<PathBuf> {
    let (bundle, image) = (asking("gpus=0")?, scratch_dir("committed")?);
    bundle.script("sleep 600")?.start("gpushim")?;
    command("cp -aT").arg(bundle.root()).arg(&image).succeed()?;
    run(&format!("gpushim delete --force {}", bundle.id)).map(|_| image)
}

#[test]
fn an_image_committed_while_running_starts_anywhere_and_with_a_volume_on_any_path() {
    on_host(Pairs4, || {
        docker::start(&image::small()?)?;
        docker(&format!("run --detach --name first --runtime gpushim {GPU} {IMAGE} sleep 600"))
            .succeed()?;
        docker("commit first committed").succeed()?;
        let in_image = |options: &str, script: &str| {
            docker(&format!("run --rm --network none {options} committed sh -c"))
                .arg(script)
                .succeed()
        };
        assert_driver(&in_image(&format!("--runtime gpushim {GPU}"), USES_DRIVER)?)?;
        let plain: Report = in_image("--runtime runc", "ldconfig && probe")?.parse()?;
        assert_eq!(plain.cuda, None);

        let library =
            |name: &str| driver::library_dir(Path::new("/")).join(name).display().to_string();
        let (cuda, nvml) = (library("libcuda.so.1"), library("libnvidia-ml.so.1"));
        for paths in [
            vec!["/usr/bin/nvidia-smi"],
            vec![&cuda],
            vec!["/etc/OpenCL/vendors/nvidia.icd", "/usr/share/glvnd", &nvml],
            vec!["/usr/bin/nvidia-smi", &cuda, &nvml],
        ] {
            let volumes: String =
                paths.iter().map(|path| format!(" --volume {path}:{path}:ro")).collect();
            let output = in_image(&format!("--runtime gpushim {GPU} {volumes}"), USES_DRIVER);
            assert_driver(&output.with_context(|| volumes.clone())?)?;
            in_image(&format!("--runtime runc {volumes}"), &format!("ls -L {}", paths.join(" ")))?;
        }
        Ok(())
    });
}

#[test]
fn an_image_committed_while_running_works_under_nvidias_toolkit() {
    let Some(runtime) = on_real_path("nvidia-container-runtime") else {
        return println!("skipped: nvidia-container-runtime is not on PATH");
    };
    on_host(Pairs4, || {
        let images = [image::small()?, committed_while_running()?];
        toolkit::install(&runtime)?;
        for image in images {
            let bundle = Bundle::new(&image)?;
            let script = format!("cat /usr/share/glvnd/egl_vendor.d/*; echo; {USES_DRIVER}");
            bundle.env("NVIDIA_VISIBLE_DEVICES=1")?.script(&script)?;
            // The toolkit edits a bundle only for `create`, so `true` stands in for its runtime there.
            write("/etc/nvidia-container-runtime/config.toml", toolkit::settings("true"))?;
            bundle.command("nvidia-container-runtime create").succeed()?;
            let output = bundle.command("runc run").succeed()?;
            assert_has(&output, "libEGL_nvidia.so.0");
            assert_driver(&output)?;
            // The other way round: the toolkit has now left its empty files and links in the layer.
            let again = Bundle::new(&bundle.root())?;
            again
                .ask("gpus=1")?
                .env(&format!("LD_LIBRARY_PATH={}", driver::library_dir("/".as_ref()).display()))?;
            assert_driver(&again.script(USES_DRIVER)?.run()?)?;
        }
        Ok(())
    });
}

#[test]
fn a_committed_image_loses_what_it_had_of_the_driver_when_its_container_stops() {
    on_host(Pairs4, || {
        let bundle = Bundle::new(&committed_while_running()?)?;
        assert_driver(&bundle.ask("gpus=1")?.script(USES_DRIVER)?.run()?)?;
        let clean = asking("")?;
        clean.run()?;
        assert_eq!(contents(&bundle.root())?, contents(&clean.root())?);
        Ok(())
    });
}

#[test]
fn the_hosts_own_root_is_never_written() {
    on_host(Pairs4, || {
        let root = scratch_dir("host")?;
        copy_program(built("probe")?, "/usr/bin/probe")?;
        run("ldconfig")?;
        bind("/", &root)?;
        let listing =
            || run("find /etc /usr/bin /usr/lib /usr/share/glvnd -maxdepth 2 -printf %p,%s,%C@\\n");
        let before = listing()?;
        for read_only in [true, false] {
            let bundle = on_root(&root, "gpus=1")?;
            bundle.edit(|config| config["root"]["readonly"] = read_only.into())?;
            drop_mounts_below(&bundle, "/sys")?;
            assert_driver(&bundle.script(USES_DRIVER)?.run()?)?;
            assert!(listing()? == before, "the host's files changed");
        }
        assert_has(&run("nvidia-smi")?, "GPU 3");
        Ok(())
    });
}

#[test]
fn a_users_read_only_directory_is_never_written() {
    on_host(Pairs4, || {
        write("/run/nvidia-persistenced/socket", "")?;
        let root = users_root()?;
        podman::install(&root, None)?;
        let in_root = |options: &str, script: &str| {
            let mut run = podman(None, &format!("run --rm --read-only {options} --rootfs"));
            run.arg(&root).args(["sh", "-c", script]).succeed()
        };
        in_root("", "true")?;
        let before = contents(&root)?;
        assert_driver(&in_root(&format!("--runtime /usr/local/bin/gpushim {GPU}"), USES_DRIVER)?)?;
        assert_eq!(contents(&root)?, before);
        Ok(())
    });
}

#[test]
fn a_second_container_on_a_shared_root_takes_nothing_from_the_first() {
    on_host(Pairs4, || {
        let layer = asking("")?;
        for root in [users_root()?, layer.root()] {
            driver::load_module(&Pairs4.machine(), driver::VERSION, driver::UVM_MAJOR)?;
            let first = on_root(&root, "gpus=1")?;
            first.script("sleep 600")?.start("gpushim")?;
            let first_still_loads = || {
                let script = format!("ldconfig -p; {USES_DRIVER}");
                let output =
                    command(&format!("gpushim exec {} sh -c", first.id)).arg(script).succeed()?;
                assert_has(&output, &format!("libnvidia-eglcore.so.{} ", driver::VERSION));
                assert_eq!(output.parse::<Report>()?.cuda_driver, Some(570));
                assert_driver(&output)
            };

            let with_hosts_dev = on_root(&root, "gpus=0")?;
            drop_mounts_below(&with_hosts_dev, "/dev")?;
            add_bind(&with_hosts_dev, "/dev", "/dev")?;
            assert_eq!(with_hosts_dev.probe()?.cuda, uuids(Pairs4, &[0]));
            first_still_loads()?;

            driver::install_files(&Pairs4.machine(), "580.65.06", Path::new("/"))?;
            driver::load_module(&Pairs4.machine(), "580.65.06", driver::UVM_MAJOR)?;
            assert_eq!(on_root(&root, "gpus=0")?.probe()?.cuda_driver, Some(580));
            first_still_loads()?;
        }
        Ok(())
    });
}

#[test]
fn a_users_directory_can_still_take_packages_and_be_deleted_after_a_start_by_root() {
    on_host(Pairs4, || {
        let (user, root) = (User::add()?, users_root()?);
        write("/run/nvidia-persistenced/socket", "")?;
        command(&format!("chown -hR {0}:{0}", User::ID)).arg(&root).succeed()?;
        assert_driver(&on_root(&root, "gpus=1")?.script(USES_DRIVER)?.run()?)?;

        let package = scratch_dir("package")?;
        let control = "Package: firmware\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n";
        write(package.join("DEBIAN/control"), control)?;
        write(package.join("lib/firmware/nvidia/tu102/gsp.bin"), "the package's")?;
        write(package.join("usr/bin/nvidia-smi"), "the package's")?;
        command("dpkg-deb --build").arg(&package).arg("/run/firmware.deb").succeed()?;
        let install = format!(
            "dpkg --force-not-root --log /dev/null --root {} --install /run/firmware.deb",
            root.display()
        );
        user.command(&install).succeed()?;
        assert_eq!(fs::read_to_string(root.join("usr/bin/nvidia-smi"))?, "the package's");

        user.command("find").arg(&root).args(["-mindepth", "1", "-delete"]).succeed()?;
        assert_eq!(names(&root), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_roots_own_driver_works_afterwards_as_it_did_before() {
    on_host(Pairs4, || {
        for dir in [driver::library_dir("/".as_ref()), "/opt/gpu/lib64".into()] {
            let root = users_root()?;
            driver::install_files(&Pairs4.machine(), "535.183.01", &root)?;
            let wanted = root.join(dir.strip_prefix("/")?);
            fs::create_dir_all(wanted.with_file_name(""))?;
            fs::rename(driver::library_dir(&root), &wanted)?;
            write(root.join("etc/ld.so.conf.d/gpu.conf"), format!("{}\n", dir.display()))?;
            image::index_libraries(&root)?;
            let layer = Bundle::new(&root)?;
            let script = "cat /usr/share/nvidia/nvoptix.bin /etc/OpenCL/vendors/*; md5sum /usr/bin/nvidia-smi; probe";
            for root in [layer.root(), root] {
                let without_gpushim = || {
                    let output = on_root(&root, "")?.script(script)?.run()?;
                    anyhow::Ok((
                        output.parse::<Report>()?.cuda_driver,
                        output.lines().take(2).collect::<String>(),
                    ))
                };
                let before = without_gpushim()?;
                assert_eq!(before.0, Some(535));
                assert_eq!(on_root(&root, "gpus=1")?.probe()?.cuda_driver, Some(570));
                assert_eq!(without_gpushim()?, before, "{}", dir.display());
            }
        }
        Ok(())
    });
}

#[test]
fn a_roots_own_driver_or_compat_library_stays_first_in_its_cache() {
    on_host(Pairs4, || {
        for dir in ["opt/gpu/lib64", "usr/local/cuda/compat"] {
            let (root, committed) = (users_root()?, scratch_dir("committed")?);
            let library = driver::working_library("libcuda.so.1", &Pairs4.machine(), "535.183.01")?;
            write(root.join(dir).join("libcuda.so.535.183.01"), library)?;
            write(root.join("etc/ld.so.conf.d/gpu.conf"), format!("/{dir}\n"))?;
            image::index_libraries(&root)?;
            let running = Bundle::new(&root)?;
            running.ask("gpus=1")?.script("sleep 600")?.start("gpushim")?;
            command("cp -aT").arg(running.root()).arg(&committed).succeed()?;
            run(&format!("gpushim delete --force {}", running.id))?;

            for root in [root, committed] {
                assert_eq!(on_root(&root, "gpus=1")?.probe()?.cuda_driver, Some(570), "{dir}");
                assert_eq!(on_root(&root, "")?.probe()?.cuda_driver, Some(535), "{dir}");
                let report = on_root(&root, "gpus=1")?.script("ldconfig && probe")?.probe()?;
                assert_eq!(report.cuda_driver, Some(570), "{dir}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_layer_that_the_hook_cannot_write_gets_every_file_and_is_cleaned() {
    on_host(Pairs4, || {
        let script = format!(
            "cat /etc/vulkan/icd.d/* /usr/share/nvidia/* /lib/firmware/*/*/* >/dev/null && /usr/bin/{USES_DRIVER}"
        );
        for runtime in ["crun", "youki", "runc"] {
            let root = users_root()?;
            fs::remove_file(root.join("etc/ld.so.cache"))?;
            let bundle = Bundle::new(&root)?;
            bundle.ask("gpus=1")?.script(&script)?.edit(|config| {
                config["root"]["readonly"] = (runtime != "runc").into();
                if runtime == "runc" {
                    let map = json!([{ "containerID": 0, "hostID": 100_000, "size": 65536 }]);
                    (config["linux"]["uidMappings"], config["linux"]["gidMappings"]) =
                        (map.clone(), map);
                    config["linux"]["sysctl"] = json!({});
                }
            })?;
            if runtime == "runc" {
                bundle.push("/linux/namespaces", json!({ "type": "user" }))?;
            }
            let mut start = bundle.command(&format!("{} run", shim_for(runtime)?));
            assert_driver(&start.succeed().context(runtime)?)?;
            assert_eq!(contents(&bundle.root())?, contents(&root)?, "{runtime}");
        }
        Ok(())
    });
}

#[test]
fn a_read_only_directory_with_no_room_for_the_driver_is_refused_or_warned_of() {
    on_host(Pairs4, || {
        let root = users_root()?;
        let bundle = on_root(&root, "gpus=1")?;
        bundle.edit(|config| config["root"]["readonly"] = true.into())?;
        drop_mounts_below(&bundle, "/dev")?;
        add_bind(&bundle, "/dev", "/dev")?;
        assert_refused(&bundle, "mount a tmpfs on /run")?;
        bundle.push(
            "/mounts",
            json!({ "destination": "/run", "type": "tmpfs", "source": "tmpfs" }),
        )?;
        assert_eq!(bundle.probe()?.cuda, uuids(Pairs4, &[1]));
        assert!(!root.join(".gpushim").exists());

        run("gpushimctl generate")?;
        podman::install(&root, None)?;
        let mut start = podman(
            None,
            "run --detach --name job --log-driver k8s-file --read-only --device gpushim.io/gpu=1 --rootfs",
        );
        start.arg(&root).arg("probe").succeed()?;
        podman(None, "wait job").succeed()?;
        let logs = podman(None, "logs job").output()?;
        assert_eq!(String::from_utf8(logs.stdout)?.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
        assert_has(&String::from_utf8(logs.stderr)?, "nvidia-smi is only in /dev/gpushim/bin");
        Ok(())
    });
}

#[test]
fn an_images_links_and_a_volume_behind_one_stay_as_they_were() {
    on_host(Pairs4, || {
        let (root, volume) = (users_root()?, scratch_dir("volume")?);
        let script = "mkdir store; mv etc/ld.so.cache store; echo /opt >store/ld.so.conf; ln -sf /store/ld.so.cache /store/ld.so.conf etc; mv lib usr; ln -s usr/lib lib";
        command("sh -ec").arg(script).current_dir(&root).succeed()?;
        command("cp -aT").arg(root.join("usr/lib")).arg(&volume).succeed()?;
        let (bundle, before) = (Bundle::new(&root)?, contents(&volume)?);
        add_bind(&bundle, &volume, "/lib")?;
        assert_driver(&bundle.ask("gpus=1")?.script(USES_DRIVER)?.run()?)?;
        assert_eq!((contents(&bundle.root())?, contents(&volume)?), (contents(&root)?, before));
        Ok(())
    });
}
