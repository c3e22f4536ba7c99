use gpushim_integration::node::driver;

use crate::support::*;

fn libraries(listing: &str) -> Vec<&str> {
    listing.lines().filter(|line| line.contains("=>")).collect()
}

#[test]
fn this_machines_own_distribution_loads_the_driver_and_keeps_its_libraries() {
    on_node(Pairs4, || {
        // An overlay does not see the mounts in its lower layer, so this root has no driver.
        let bundle = Bundle::new(Path::new("/"))?;
        image::add_program(&bundle.root(), &built("probe")?, "usr/bin/probe")?;
        let before = bundle.script("ldconfig -p")?.run()?;
        let script = "ldconfig -p; env -i /usr/bin/nvidia-smi && ldconfig && probe";
        let output = bundle.ask("gpus=1")?.script(script)?.run()?;
        let (ours, theirs): (Vec<_>, Vec<_>) =
            libraries(&output).into_iter().partition(|line| line.contains("/dev/gpushim/"));
        assert_eq!(theirs, libraries(&before));
        assert_has(&ours.concat(), "=> /dev/gpushim/lib/libcuda.so.1");
        assert_has(&output, &format!("Driver Version: {}", driver::VERSION));
        assert_eq!(output.parse::<Report>()?.cuda, uuids(Pairs4, &[1]));
        Ok(())
    });
}

#[test]
fn root_in_the_container_cannot_write_the_hosts_driver() {
    on_node(Pairs4, || {
        let script = "for f in /dev/gpushim/lib/* /dev/gpushim/bin/* /dev/gpushim/new; do touch $f; done 2>&1";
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
    on_node(Pairs4, || {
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
fn a_bundle_that_brings_a_driver_gets_no_second_one() {
    on_node(Pairs4, || {
        let bundle = asking("gpus=0")?;
        let library = driver::library_dir(Path::new("/")).join("libcuda.so.1");
        bundle.push(
            "/mounts",
            json!({ "source": library, "destination": library, "options": ["bind", "ro"] }),
        )?;
        assert_eq!(
            bundle.script("! [ -e /dev/gpushim ] && probe")?.probe()?.cuda,
            uuids(Pairs4, &[0])
        );
        Ok(())
    });
}

#[test]
fn an_images_links_lead_nowhere_outside_it() {
    on_node(Pairs4, || {
        let volume = scratch_dir("volume")?;
        let bundle = asking("gpus=0")?;
        bundle.push(
            "/mounts",
            json!({ "source": volume, "destination": "/volume", "options": ["rbind"] }),
        )?;
        fs::remove_dir_all(bundle.root().join("etc/ld.so.conf.d"))?;
        link("/volume", bundle.root().join("etc/ld.so.conf.d"))?;
        link(volume.join("cache"), bundle.root().join("etc/ld.so.cache"))?;
        assert_eq!(bundle.probe()?.cuda, uuids(Pairs4, &[0]));
        assert_eq!(names(&volume), [""; 0]);
        Ok(())
    });
}
