use gpushim_integration::node::driver;

use crate::support::*;

const CTL: &str = "/usr/local/bin/gpushimctl";

/// Puts a script in the place of `gpushimctl`.
fn replace_ctl(script: &str) -> Result<()> {
    nix::mount::umount(CTL)?;
    write_program(CTL, format!("#!/bin/sh\n{script}"))
}

#[test]
fn creates_that_start_together_discover_once_and_a_new_driver_is_noticed() {
    on_node(Nvswitch8, || {
        replace_ctl(&format!(
            "echo >> /run/discoveries; exec {} \"$@\"",
            built("gpushimctl")?.display()
        ))?;
        let image = image::small()?;
        let start = || {
            Bundle::new(&image)?
                .ask("gpus=0")?
                .script("nvidia-smi; stat -c %t /dev/nvidia-uvm")?
                .run()
        };
        let outputs = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(start)).map(|thread| thread.join().unwrap())
        });
        for output in outputs {
            assert_has(&output?, driver::VERSION);
        }
        assert_eq!(fs::read("/run/discoveries")?.len(), 1);

        driver::load_module(&Nvswitch8.machine(), "580.65.06", 0x7b)?;
        assert_refused(&asking("gpus=0")?, "does not match the kernel's driver")?;
        driver::install_files(&Nvswitch8.machine(), "580.65.06", Path::new("/"))?;
        let output = start()?;
        assert_has(&output, "580.65.06");
        assert_has(&output, "\n7b\n");
        Ok(())
    });
}

#[test]
fn a_discovery_that_crashes_is_reported_and_a_corrupt_inventory_is_rebuilt() {
    on_node(Pairs4, || {
        write("/run/gpushim/inventory.json", "{torn")?;
        assert_eq!(asking("gpus=0")?.probe()?.cuda, uuids(Pairs4, &[0]));
        write("/run/gpushim/inventory.json", "")?;
        replace_ctl("kill -SEGV $$")?;
        assert_refused(&asking("gpus=0")?, "gpushimctl ended with signal: 11")
    });
}

#[test]
fn a_confined_caller_counts_its_own_gpus_and_leaves_the_nodes_inventory_alone() {
    on_node(Pairs4, || {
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
