//! Each way in which a program looks for the driver.

use std::env::consts::ARCH;
use std::path::PathBuf;

use gpushim_integration::host::debian_driver;

use crate::support::*;

const OLD_VERSION: &str = "535.183.01";

/// This C program loads each library that it is given, and then prints the CUDA version of the last.
const LOAD: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    int main(int count, char **names) {
        void *library = 0;
        for (int i = 1; i < count; i++)
            if (!(library = dlopen(names[i], RTLD_NOW))) return fprintf(stderr, "%s\n", dlerror());
        int version = 0;
        ((int (*)(int *)) dlsym(library, "cuDriverGetVersion"))(&version);
        return printf("%d\n", version) < 0;
    }"#;

/// Makes an image with `load`, and with the parts of glibc that NVIDIA's real libraries need.
fn image_with_load(flags: &str) -> Result<PathBuf> {
    let image = image::small()?;
    image::compile(&format!("gcc {flags}"), LOAD, &image.join("usr/bin/load"))?;
    for name in ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"] {
        let path = format!("lib/{ARCH}-linux-gnu/{name}");
        copy_program(Path::new("/").join(&path), image.join(&path))?;
    }
    Ok(image)
}

fn loader() -> Result<String> {
    let needed = run("ldd /bin/true")?;
    needed
        .split_whitespace()
        .find(|word| word.contains("/ld-linux"))
        .map(String::from)
        .context("no loader")
}

#[test]
fn the_hosts_driver_beats_the_images_copy_by_any_path() {
    on_host(Pairs4, || {
        let usual = driver::library_dir(Path::new("/")).display().to_string();
        let old = driver::working_library("libcuda.so.1", &Pairs4.machine(), OLD_VERSION)?;
        // NVIDIA's toolkit leaves an empty file in a committed image.
        for content in [&old[..], &[]] {
            for dir in [&*usual, "/usr/lib64", "/usr/local/nvidia/lib64"] {
                let image = image_with_load(&format!("-Wl,--disable-new-dtags,-rpath,{dir}"))?;
                let (in_image, file) = (image.join(&dir[1..]), format!("libcuda.so.{OLD_VERSION}"));
                write(in_image.join(&file), content)?;
                link(&file, in_image.join("libcuda.so.1"))?;
                for read_only in [false, true] {
                    let bundle = Bundle::new(&image)?;
                    bundle.ask("gpus=0")?.env(&format!("LD_LIBRARY_PATH={dir}"))?;
                    bundle.script(&format!(
                        "load {dir}/libcuda.so.1 && env -i /usr/bin/load libcuda.so.1 && probe"
                    ))?;
                    if read_only {
                        make_read_only(&bundle)?;
                    }
                    let plan =
                        run(&format!("gpushimctl explain --bundle {}", bundle.dir.display()))?;
                    assert_has(&plan, &format!("the image's driver in {dir}"));
                    assert_eq!(bundle.probe()?.cuda_driver, Some(570), "{dir}");
                    assert_eq!(
                        fs::read(bundle.root().join(&dir[1..]).join("libcuda.so.1"))?,
                        content
                    );
                }
            }
        }

        let image = image::small()?;
        write(image.join("opt/old/libcuda.so.1"), old)?;
        write(image.join("etc/ld.so.conf.d/old.conf"), "/opt/old\n")?;
        image::index_libraries(&image)?;
        let bundle = Bundle::new(&image)?;
        let report = bundle.ask("gpus=0")?.script("LD_LIBRARY_PATH=/opt/old probe")?.probe()?;
        assert_eq!(report.cuda_driver, Some(570));
        Ok(())
    });
}

#[test]
fn real_libraries_load_without_the_loaders_cache_and_by_their_usual_paths() {
    on_host(Plain, || {
        debian_driver::install(&Pairs4.machine())?;
        let bundle = Bundle::new(&image_with_load("")?)?;
        let names = "libnvcuvid.so.1 libnvidia-encode.so.1 libnvidia-ptxjitcompiler.so.1 libEGL_nvidia.so.0 libcuda.so.1";
        let usual = driver::library_dir(Path::new("/"));
        let script = format!(
            "env -i {} --inhibit-cache /usr/bin/load {names} && cd {} && load ./libnvcuvid.so.1 ./libcuda.so",
            loader()?,
            usual.display()
        );
        assert_eq!(bundle.ask("gpus=0")?.script(&script)?.run()?, "12020\n12020\n");
        Ok(())
    });
}

#[test]
fn the_linker_and_a_sandbox_with_its_own_dev_find_the_driver() {
    on_host(Plain, || {
        debian_driver::install(&Pairs4.machine())?;
        // An overlay does not see the mounts in its lower layer, so this root has gcc and no driver.
        let bundle = Bundle::new(Path::new("/"))?;
        image::compile("gcc", LOAD, &bundle.root().join("usr/bin/load"))?;
        copy_program(
            host::tool("bubblewrap")?.join("usr/bin/bwrap"),
            bundle.root().join("usr/bin/bwrap"),
        )?;
        write(
            bundle.root().join("main.c"),
            "int cuvidCreateDecoder(); int main(int n) { return n > 1 && cuvidCreateDecoder(); }",
        )?;
        bundle.ask("gpus=0")?.edit(|config| config["linux"]["seccomp"] = Value::Null)?;
        for set in ["bounding", "effective", "permitted"] {
            bundle.push(&format!("/process/capabilities/{set}"), "CAP_SYS_ADMIN")?;
        }
        let script = "gcc main.c -lnvcuvid -lnvidia-encode -lcuda -lnvidia-ml && ./a.out && \
                      bwrap --ro-bind / / --dev /dev --dev-bind /dev/nvidiactl /dev/nvidiactl \
                      load libnvcuvid.so.1 libcuda.so.1";
        assert_eq!(bundle.script(script)?.run()?, "12020\n");
        Ok(())
    });
}

#[test]
fn a_real_compat_library_wins_only_on_a_driver_that_its_note_lists() {
    on_host(Plain, || {
        let image = image_with_load("")?;
        let compat = image.join("usr/local/cuda/compat");
        fs::create_dir_all(&compat)?;
        command("cp -aT").arg(host::tool("compat")?.join("cuda-compat")).arg(&compat).succeed()?;
        write(image.join("etc/ld.so.conf.d/00-compat.conf"), "/usr/local/cuda/compat\n")?;
        image::index_libraries(&image)?;
        let script = format!(
            "load libcuda.so.1 && {} --inhibit-cache /usr/bin/load libcuda.so.1 && ldconfig && load libcuda.so.1",
            loader()?
        );
        // The library is 590's, for CUDA 13.1.
        for (version, wins) in [("570.124.06", true), ("565.57.01", false), ("595.45.04", false)] {
            driver::install_files(&Pairs4.machine(), version, Path::new("/"))?;
            driver::load_module(&Pairs4.machine(), version, driver::UVM_MAJOR)?;
            for library_path in ["", "/usr/local/cuda/compat"] {
                let bundle = Bundle::new(&image)?;
                bundle.ask("gpus=0")?.env(&format!("LD_LIBRARY_PATH={library_path}"))?;
                let expected = format!("{}\n", if wins { "13010" } else { &version[..3] });
                assert_eq!(
                    bundle.script(&script)?.run()?,
                    expected.repeat(3),
                    "{version} {library_path}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_stub_a_lone_library_and_a_dangling_link_all_lead_to_the_hosts() {
    on_host(Pairs4, || {
        let image = image_with_load("")?;
        let usual = driver::library_dir(Path::new("/")).display().to_string();
        write(image.join("opt/stubs/libcuda.so"), driver::empty_library("libcuda.so.1")?)?;
        write(image.join("opt/video/libnvcuvid.so.1"), "")?;
        link(format!("libcuda.so.{OLD_VERSION}"), image.join(&usual[1..]).join("libcuda.so.1"))?;
        let bundle = Bundle::new(&image)?;
        bundle.ask("gpus=0")?.env("LD_LIBRARY_PATH=/opt/stubs:/opt/video")?;
        let script = format!("load libnvcuvid.so.1 libcuda.so && load {usual}/libcuda.so.1");
        assert_eq!(bundle.script(&script)?.run()?, "570\n570\n");
        assert_eq!(names(bundle.root().join(&usual[1..])), ["libcuda.so.1"]);
        Ok(())
    });
}

#[test]
fn an_image_with_glibc_in_no_usual_place_has_the_driver_in_both() {
    on_host(Pairs4, || {
        let image = scratch_dir("image")?;
        image::add_program(&image, &on_path("busybox").context("no busybox")?, "bin/sh")?;
        let script = format!(
            "[ -s /usr/lib64/libcuda.so.1 -a -s /usr/lib/{ARCH}-linux-gnu/libcuda.so.1 ] && echo both"
        );
        assert_eq!(Bundle::new(&image)?.ask("gpus=0")?.script(&script)?.run()?, "both\n");
        Ok(())
    });
}

#[test]
fn a_compat_library_in_ngcs_layout_wins_when_it_suits() {
    on_host(Pairs4, || {
        for (version, winner) in [("580.65.06", 580), (OLD_VERSION, 570)] {
            for is_linked in [false, true] {
                let bundle = asking("gpus=0")?;
                let (compat, file) =
                    (bundle.root().join("usr/local/cuda/compat"), format!("libcuda.so.{version}"));
                write(
                    compat.join("lib.real").join(&file),
                    driver::working_library("libcuda.so.1", &Pairs4.machine(), version)?,
                )?;
                link(file, compat.join("lib.real/libcuda.so.1"))?;
                if is_linked {
                    link("lib.real", compat.join("lib"))?;
                }
                bundle.env("LD_LIBRARY_PATH=/usr/local/cuda/compat/lib")?;
                assert_eq!(bundle.probe()?.cuda_driver, Some(winner), "{version} {is_linked}");
            }
        }
        Ok(())
    });
}
