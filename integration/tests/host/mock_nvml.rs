//! Discovery and the real `nvidia-smi`, against the mock NVML of NVIDIA's k8s-test-infra.

use std::env::consts::ARCH;
use std::path::PathBuf;

use gpushim_integration::host::{debian_driver, sysfs};
use gpushim_integration::machines::{Gpu, Machine};

use crate::support::*;

/// Names the mock's `libnvidia-ml.so`, which has its profiles in `configs` beside it.
const VARIABLE: &str = "SIMNODE_MOCK_NVML";
/// The mock looks for its profile two directories above its own.
const PROFILE: &str = "config/config.yaml";

struct Mock {
    profiles: PathBuf,
    installed: PathBuf,
    version: String,
}

impl Mock {
    /// Installs NVIDIA's real userland, with the mock in the place of its NVML.
    fn install() -> Result<Self> {
        let built = PathBuf::from(std::env::var_os(VARIABLE).context("the variable is not set")?);
        let version = debian_driver::install(&Machine::default())?;
        let dir = driver::library_dir(Path::new("/"));
        copy_program(&built, dir.join("libnvidia-ml.so.1").canonicalize()?)?;
        Ok(Self {
            profiles: built.with_file_name("configs"),
            installed: dir.join(PROFILE),
            version,
        })
    }

    /// Makes the host the machine of one profile, after `edit` has changed that.
    fn load(&self, name: &str, edit: impl Fn(String) -> String) -> Result<Machine> {
        let text = fs::read_to_string(self.profiles.join(format!("mock-nvml-config-{name}.yaml")))?;
        let values = |key: &str| -> Vec<String> {
            let lines = text.lines().filter_map(|line| line.trim().strip_prefix(key));
            lines.filter_map(|value| Some(value.split('"').nth(1)?.to_owned())).collect()
        };
        let model = Nvswitch8.machine().gpus;
        let described = values("uuid:").into_iter().zip(values("bus_id:")).zip(0..);
        let gpus = described.map(|((uuid, pci), minor)| Gpu {
            uuid,
            pci: pci.to_lowercase(),
            minor,
            ..model[minor as usize].clone()
        });
        let machine = Machine { gpus: gpus.collect(), ..Machine::default() };
        write(&self.installed, edit(text.replace(&values("driver_version:")[0], &self.version)))?;

        let clear = "rm -rf /run/gpushim /proc/driver/nvidia/gpus /sys/bus/pci /dev/nvidia[0-9]";
        command("sh -c").arg(clear).succeed()?;
        sysfs::add_devices(&machine)?;
        driver::load_module(&machine, &self.version, driver::UVM_MAJOR)?;
        Ok(machine)
    }
}

#[test]
#[ignore = "needs NVIDIA's mock NVML, which has no package, at the path in SIMNODE_MOCK_NVML"]
fn the_real_nvidia_smi_lists_the_gpus_of_its_container() {
    on_host(Plain, || {
        let mock = Mock::install()?;
        let gpus = mock.load("h100", |text| text)?.gpus;
        let image = image::small()?;
        for name in ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libresolv.so.2"] {
            let path = format!("lib/{ARCH}-linux-gnu/{name}");
            copy_program(Path::new("/").join(&path), image.join(&path))?;
        }
        copy_program(&mock.installed, image.join(PROFILE))?;
        let bundle = Bundle::new(&image)?;
        bundle.ask("gpus=2,5")?.env(&format!("MOCK_NVML_CONFIG=/{PROFILE}"))?;

        let query = "nvidia-smi --query-gpu=uuid,driver_version --format=csv,noheader";
        let expected = [2, 5].map(|gpu| format!("{}, {}\n", gpus[gpu].uuid, mock.version));
        assert_eq!(bundle.script(query)?.run()?, expected.concat());
        assert_eq!(bundle.script("nvidia-smi")?.run()?.matches("NVIDIA H100").count(), 2);
        Ok(())
    });
}

#[test]
#[ignore = "needs NVIDIA's mock NVML, which has no package, at the path in SIMNODE_MOCK_NVML"]
fn discovery_reads_each_of_the_mocks_machines() {
    on_host(Plain, || {
        let mock = Mock::install()?;
        // The B200 profile has links, but no switch for them to reach.
        for (name, model, is_linked) in [
            ("a100", "A100", true),
            ("h100", "H100", true),
            ("b200", "B200", false),
            ("gb200", "GB200", true),
            ("gb300", "GB300", true),
            ("l40s", "L40S", false),
            ("t4", "T4", false),
        ] {
            let mut gpus = mock.load(name, |text| text)?.gpus;
            gpus.sort_by_key(|gpu| gpu.pci.clone());
            let linked = if is_linked { gpus.len() - 1 } else { 0 };
            let listing = json_of("list")?;
            let rows = listing["gpus"].as_array().context("no GPUs")?;
            assert_eq!((rows.len(), &listing["problems"]), (gpus.len(), &json!([])), "{name}");
            for (row, gpu) in rows.iter().zip(&gpus) {
                let expected = json!([gpu.uuid, gpu.pci, format!("/dev/nvidia{}", gpu.minor)]);
                assert_eq!(json!([row["uuid"], row["pci"], row["node"]]), expected, "{name}");
                assert_has(&row["model"].to_string(), model);
                assert_eq!(row["nvlink"].as_array().map(Vec::len), Some(linked), "{name}");
            }
            let plan = run("gpushimctl explain --gpus 0")?;
            assert!(!plan.contains("fabric"), "{name}: {plan}");
        }

        mock.load("h100", |text| text.replace("state: \"auto\"", "state: \"in_progress\""))?;
        assert_has(&run("gpushimctl explain --gpus 0")?, "has not joined its NVSwitch fabric");
        for mode in ["lost", "fallen_off_bus"] {
            let failed = format!("minor_number: 3\n    failure:\n      mode: {mode}");
            mock.load("gb200", |text| text.replace("minor_number: 3", &failed))?;
            assert_has(&command("gpushimctl explain --gpus 4").fail()?, "NVML cannot read GPU 3");
        }
        Ok(())
    });
}
