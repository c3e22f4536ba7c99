//! When an image's CUDA forward-compatibility libraries are used instead of the host's driver.

use crate::support::*;

const DIR: &str = "usr/local/cuda-12/compat";

/// Returns a bundle whose image lists a compat library first in its loader cache.
fn with_compat(version: &str, supported: Option<&str>) -> Result<Bundle> {
    let bundle = asking("gpus=0")?;
    let (root, name) = (bundle.root(), format!("libcuda.so.{version}"));
    let library = root.join(DIR).join(&name);
    let bytes = driver::working_library("libcuda.so.1", &Pairs4.machine(), version)?;
    write(&library, &bytes)?;
    if let Some(drivers) = supported {
        let text = format!("{{\"format\":1,\"CUDA version\":\"13.0\",\"driver\":[{drivers}]}}\0");
        let header = [19, text.len() as u32, 0xAB].map(u32::to_ne_bytes).concat();
        write(
            "/run/note",
            [&header, &b"NVIDIA Corporation\0\0"[..], text.as_bytes(), &[0; 3]].concat(),
        )?;
        let section = ".note.cuda.fwd_compatibility";
        command(&format!("objcopy --add-section {section}=/run/note")).arg(&library).succeed()?;
        command(&format!("objcopy --set-section-alignment {section}=4")).arg(&library).succeed()?;
        let description = bytes.rsplit(|byte| *byte == 0).next().unwrap_or_default();
        write(&library, [&fs::read(&library)?, &b"\0"[..], description].concat())?;
    }
    link("cuda-12", root.join("usr/local/cuda"))?;
    write(root.join("etc/ld.so.conf.d/00-compat-1.conf"), format!("/{DIR}\n"))?;
    image::index_libraries(&root).map(|()| bundle)
}

#[test]
fn a_compat_library_wins_exactly_when_it_fits_the_driver() {
    on_host(Pairs4, || {
        for (version, supported, winner) in [
            ("535.230.02", None, 570),
            ("535.230.02", Some("470,535,570"), 570),
            ("580.65.06", None, 580),
            ("580.65.06", Some("535,570"), 580),
            ("580.65.06", Some("535,550"), 570),
        ] {
            let case = format!("{version} for {supported:?}");
            let loaded = |bundle: &Bundle| bundle.probe().map(|report| report.cuda_driver);
            let bundle = with_compat(version, supported)?;
            assert_eq!(loaded(&bundle)?, Some(winner), "{case}");
            bundle.script("[ -z \"$(ldconfig 2>&1)\" ] && nvidia-smi && probe")?;
            assert_eq!(loaded(&bundle)?, Some(winner), "{case}, after ldconfig");
            let bundle = with_compat(version, supported)?;
            assert_eq!(
                loaded(bundle.env(&format!("LD_LIBRARY_PATH=/{DIR}"))?)?,
                Some(winner),
                "{case}, on the path"
            );
            let bundle = with_compat(version, supported)?;
            make_read_only(&bundle)?;
            assert_eq!(loaded(&bundle)?, Some(winner), "{case}, read-only");
        }
        Ok(())
    });
}

#[test]
fn a_consumer_gpu_never_takes_a_compat_library() {
    on_host(Pairs4, || {
        let mut machine = Pairs4.machine();
        machine.gpus[0].model = "NVIDIA GeForce RTX 4090";
        driver::install_files(&machine, driver::VERSION, Path::new("/"))?;
        assert_eq!(with_compat("580.65.06", None)?.probe()?.cuda_driver, Some(570));
        Ok(())
    });
}
