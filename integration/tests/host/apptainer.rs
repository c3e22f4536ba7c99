//! The hook-free spec, and committed images, under Apptainer.

use std::process::Command;

use gpushim_integration::apptainer::{self, apptainer};
use gpushim_integration::docker::IMAGE;
use gpushim_integration::podman::{self, podman};

use crate::support::*;

const SPEC: &str = "/var/run/cdi/gpushim-gpushim.io-gpu.json";
const STORE: &str = "/var/lib/gpushim/drivers";

fn user_with_image() -> Result<User> {
    podman::install(&image::small()?, None)?;
    let user = User::add()?;
    apptainer::import(&user, IMAGE).map(|()| user)
}

fn read_spec(path: impl AsRef<Path>) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

fn list<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Apptainer 1.4 has no `--device`. Version 1.5 turns a spec's device nodes and mounts into these binds.
fn exec(user: &User, spec: &Value, device: &str, image: &str, script: &str) -> Result<Command> {
    let mut command = apptainer(user, "exec --contain")?;
    let device = list(spec, "/devices").iter().find(|known| known["name"] == device);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    for edited in [device.context("no such device")?, spec] {
        assert!(list(edited, "/containerEdits/hooks").is_empty());
        for node in list(edited, "/containerEdits/deviceNodes") {
            command.arg("--bind").arg(text(&node["path"]));
        }
        for mount in list(edited, "/containerEdits/mounts") {
            let [source, target] = [&mount["hostPath"], &mount["containerPath"]].map(text);
            command.arg("--bind").arg(format!("{source}:{target}:ro"));
        }
    }
    command.args([image, "sh", "-ec", script]);
    Ok(command)
}

/// The programs and vendor files must be at their usual paths, and no file may be an empty mount point.
const SHOW_FILES: &str = "nvidia-smi; cat /etc/vulkan/icd.d/nvidia_icd.json /etc/OpenCL/vendors/nvidia.icd \
    /usr/share/glvnd/egl_vendor.d/10_nvidia.json; test -s /usr/lib/*-gnu/gbm/nvidia-drm_gbm.so; echo; probe";

#[track_caller]
fn assert_whole_driver(output: &str, gpu: usize) -> Result<()> {
    for part in ["Driver Version: 570", "\"libGLX_nvidia.so.0\"", "opencl.so.1", "libEGL_nvidia"] {
        assert_has(output, part);
    }
    let report: Report = output.parse()?;
    assert_eq!((report.cuda, report.cuda_driver), (uuids(Pairs4, &[gpu]), Some(570)));
    Ok(())
}

#[test]
fn the_specs_binds_bring_the_stored_driver_under_every_name() {
    on_host(Pairs4, || {
        let user = user_with_image()?;
        let under_gpushim = asking("gpus=0")?.script("ls /usr/lib/gpushim/lib")?.run()?;
        run("gpushimctl generate --no-hooks")?;
        let spec = read_spec(SPEC)?;
        for mount in list(&spec, "/containerEdits/mounts") {
            assert_has(&mount["hostPath"].to_string(), STORE);
        }
        // A package upgrade takes the host's files away, while the module stays loaded.
        fs::remove_file(driver::library_dir("/".as_ref()).join("libcuda.so.570.124.06"))?;

        assert_whole_driver(&exec(&user, &spec, "2", IMAGE, SHOW_FILES)?.succeed()?, 2)?;
        let names = exec(&user, &spec, "2", IMAGE, "ls /.singularity.d/libs")?.succeed()?;
        assert_eq!(names, under_gpushim);
        assert_has(&names, "libnvidia-ptxjitcompiler.so.1\n");
        Ok(())
    });
}

#[test]
fn a_user_generates_the_spec_on_a_host_with_no_stored_driver() {
    on_host(Pairs4, || {
        let user = user_with_image()?;
        let generate =
            |dir| user.command(&format!("gpushimctl generate --no-hooks --output {dir}"));
        generate("cdi").succeed()?;
        assert!(!Path::new(STORE).exists());
        let spec = read_spec(user.home.join("cdi/gpushim-gpushim.io-gpu.json"))?;
        assert_whole_driver(&exec(&user, &spec, "1", IMAGE, SHOW_FILES)?.succeed()?, 1)?;

        assert_has(&generate("-").fail()?, "give --output a directory");
        assert_has(&generate("a,b").fail()?, "Apptainer cannot mount");
        assert!(!user.home.join("a,b").exists());
        run("gpushimctl discover")?;
        generate("cdi").succeed()?;
        assert!(names(user.home.join("cdi")).iter().all(|name| name.ends_with(".json")));
        Ok(())
    });
}

#[test]
fn nvidias_real_libraries_find_each_other() {
    on_host(Plain, || {
        let version = host::debian_driver::install(&Pairs4.machine())?;
        let root = image::small()?;
        let source = "#include <dlfcn.h>\n#include <stdio.h>\nint main(int count, char **names) {\n\
            while (*++names) if (!dlopen(*names, RTLD_NOW)) return puts(dlerror()), 1;\n\
            return puts(\"loaded\"), 0; }";
        let program = scratch_dir("load")?.join("load");
        image::compile(
            "gcc -Wl,--no-as-needed -lm -l:libdl.so.2 -l:libpthread.so.0 -l:librt.so.1",
            source,
            &program,
        )?;
        image::add_program(&root, &program, "usr/bin/load")?;
        podman::install(&root, None)?;
        let user = User::add()?;
        apptainer::import(&user, IMAGE)?;

        run("gpushimctl generate --no-hooks")?;
        // The encoder needs the decoder by its soname, and EGL needs a library by its versioned name.
        let script = "load libcuda.so.1 libcuda.so libnvidia-encode.so.1 libEGL_nvidia.so.0 \
            libnvidia-ptxjitcompiler.so.1; readlink -f /.singularity.d/libs/libcuda.so.*.*";
        let output = exec(&user, &read_spec(SPEC)?, "0", IMAGE, script)?.succeed()?;
        assert_eq!(output, format!("loaded\n/.singularity.d/libs/libcuda.so.{version}\n"));
        Ok(())
    });
}

#[test]
fn an_image_committed_while_running_works_like_the_clean_one() {
    on_host(Pairs4, || {
        let user = user_with_image()?;
        let start =
            "--runtime /usr/local/bin/gpushim run --detach --name job --annotation gpushim/gpus=0";
        podman(None, &format!("{start} {IMAGE} sleep 600")).succeed()?;
        podman(None, "commit job committed").succeed()?;
        apptainer::import(&user, "committed")?;
        assert!(user.home.join("committed/usr/bin/nvidia-smi").exists());

        // Apptainer looks the host's driver up in the loader's cache.
        run("ldconfig")?;
        let script = "nvidia-smi; cat /usr/share/glvnd/egl_vendor.d/* /usr/share/vulkan/icd.d/* \
            /usr/share/nvidia/nvoptix.bin; echo; probe | grep -o '\"cuda_driver\":[0-9]*'";
        let with_nv = |image| {
            let output =
                apptainer(&user, "exec --nv")?.args([image, "sh", "-ec", script]).output()?;
            let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8);
            anyhow::Ok((stdout?, stderr?))
        };
        let clean = with_nv(IMAGE)?;
        assert_has(&clean.0, "\"cuda_driver\":570");
        assert_eq!(with_nv("committed")?, clean);

        run("gpushimctl generate --no-hooks")?;
        assert_whole_driver(
            &exec(&user, &read_spec(SPEC)?, "3", "committed", SHOW_FILES)?.succeed()?,
            3,
        )
    });
}

#[test]
fn podman_runs_the_spec_too() {
    on_host(Pairs4, || {
        podman::install(&image::small()?, None)?;
        run("gpushimctl generate --no-hooks")?;
        for runtime in ["runc", "/usr/local/bin/gpushim"] {
            let start =
                format!("--runtime {runtime} run --rm --device gpushim.io/gpu=1 {IMAGE} sh -ec");
            assert_whole_driver(&podman(None, &start).arg(SHOW_FILES).succeed()?, 1)?;
        }
        Ok(())
    });
}
