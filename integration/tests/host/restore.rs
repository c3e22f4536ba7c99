//! Checkpoint and restore with CRIU.

use gpushim_integration::criu;
use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::podman::{self, podman};

use crate::support::*;

/// Keeps a token in memory, which a fresh start would change.
const JOB: &str = "token=$(cat /proc/sys/kernel/random/uuid); while :; do \
    echo $token > /dev/shm/next; mv /dev/shm/next /dev/shm/token; usleep 20000; done";
/// Waits for the job to write its token again, and shows how the container has the driver.
const LOOK: &str = "rm -f /dev/shm/token; n=0; until [ -e /dev/shm/token ]; do usleep 10000; \
    [ $((n += 1)) -lt 3000 ]; done; cat /dev/shm/token; grep -o '[^ ]*libcuda.*' /proc/1/maps; \
    nvidia-smi; ldconfig -p; find /etc /usr/lib /usr/bin -name '*nvidia*' -o -name '*cuda*' | sort; \
    cat /etc/vulkan/icd.d/* /etc/nvidia/*/*; probe | grep -o '^.*\"env\"'";

/// An image whose `job` loads `libcuda`, and then runs `JOB`.
fn job_image() -> Result<std::path::PathBuf> {
    let root = image::small()?;
    let source = format!(
        "#include <dlfcn.h>\n#include <stdlib.h>\n\
         int main() {{ return !dlopen(\"libcuda.so.1\", RTLD_NOW) || system({JOB:?}); }}"
    );
    image::compile("gcc", &source, &root.join("usr/bin/job"))?;
    Ok(root)
}

fn job(requests: &str) -> Result<Bundle> {
    let bundle = Bundle::new(&job_image()?)?;
    bundle.ask(requests)?.share_namespace("network", None)?.edit(|config| {
        config["process"]["args"] = json!(["job"]);
        config["linux"]["sysctl"] = json!({});
    })?;
    Ok(bundle)
}

/// Runs `gpushim WORDS` for the bundle, with no descriptor that the container would keep open.
fn detach(bundle: &Bundle, words: &str) -> Result<()> {
    let log = bundle.dir.join("log");
    let mut start = bundle.command(&format!("gpushim --log {} {words} --detach", log.display()));
    let null = || fs::OpenOptions::new().write(true).open("/dev/null");
    let status = start.current_dir(&bundle.dir).stdout(null()?).stderr(null()?).status()?;
    anyhow::ensure!(status.success(), "{start:?}: {}", fs::read_to_string(log)?);
    Ok(())
}

fn checkpoint(bundle: &Bundle, flags: &str) -> std::process::Command {
    let mut checkpoint = command(&format!("gpushim checkpoint {flags} {}", bundle.id));
    checkpoint.current_dir(&bundle.dir);
    checkpoint
}

fn look(bundle: &Bundle) -> Result<String> {
    command(&format!("gpushim exec {} sh -ec", bundle.id)).arg(LOOK).succeed()
}

/// Checks that a restore from `from`'s checkpoint is refused, and writes nothing to the bundle or its root.
#[track_caller]
fn assert_not_restored(bundle: &Bundle, from: &Bundle, cause: &str) -> Result<()> {
    let contents = || anyhow::Ok((fs::read(bundle.config_path())?, tree(&bundle.root())?));
    let before = contents()?;
    let restore = format!("gpushim restore --image-path {}/checkpoint", from.dir.display());
    assert_has(&bundle.command(&restore).fail()?, cause);
    assert!(contents()? == before, "the bundle changed");
    Ok(())
}

#[test]
fn a_restored_container_goes_on_with_its_gpus_and_driver() {
    on_host(Pairs4, || {
        criu::install()?;
        fs::create_dir("/run/nvidia-persistenced")?;
        let _daemon = std::os::unix::net::UnixListener::bind("/run/nvidia-persistenced/socket")?;
        let bundle = job("gpus=1 peers=nvlink")?;
        detach(&bundle, "run")?;
        let before = look(&bundle)?;
        assert_has(&before, "/usr/lib/gpushim/files/libcuda.so.570");
        assert_has(&before, &format!("\"cuda\":{}", json!(uuids(Pairs4, &[1]))));

        // A restored container can be checkpointed again.
        for flags in ["", "--image-path images/second"] {
            checkpoint(&bundle, flags).succeed()?;
            assert!(!bundle.root().join("usr/bin/nvidia-smi").exists());
            detach(&bundle, &format!("restore {flags}"))?;
            assert_eq!(look(&bundle)?, before);
        }
        let exec = format!("gpushim exec {} sh -c", bundle.id);
        let report: Report = command(&exec).arg(MKNOD_AND_PROBE).succeed()?.parse()?;
        assert_eq!(report.gpu_minors().len(), 2, "the cgroup allows the GPU and its peer alone");

        run(&format!("gpushim delete --force {}", bundle.id))?;
        assert_eq!(tree(&bundle.root())?.iter().find(|path| path.contains("nvidia")), None);
        Ok(())
    });
}

#[test]
fn a_checkpoint_is_restored_only_with_what_it_had() {
    on_host(Pairs4, || {
        criu::install()?;
        let first = job("gpus=0")?;
        detach(&first, "run")?;
        let before = look(&first)?;
        checkpoint(&first, "").succeed()?;

        for (requests, cause) in [
            ("gpus=1", "its GPUs would change"),
            ("", "its GPUs would change"),
            ("gpus=0 peers=nvlink", "its peers would change from none"),
            ("gpus=0 rdma=all", "RDMA"),
        ] {
            assert_not_restored(&job(requests)?, &first, cause)?;
        }
        let (machine, second) = (Pairs4.machine(), job("gpus=0")?);
        driver::load_module(&machine, driver::VERSION, 0x7b)?;
        assert_not_restored(&second, &first, "/dev/nvidia-uvm would change from 120:0 to 123:0")?;
        driver::install_files(&machine, "580.65.06", Path::new("/"))?;
        driver::load_module(&machine, "580.65.06", driver::UVM_MAJOR)?;
        assert_not_restored(&second, &first, "its driver would change from 570.124.06")?;
        driver::install_files(&machine, driver::VERSION, Path::new("/"))?;
        driver::load_module(&machine, driver::VERSION, driver::UVM_MAJOR)?;

        let note = first.dir.join("checkpoint/gpushim.json");
        let noted = fs::read(&note)?;
        fs::write(&note, "{")?;
        assert_not_restored(&second, &first, "cannot read")?;
        fs::remove_file(&note)?;
        assert_not_restored(&second, &first, "has no gpushim.json")?;
        fs::write(&note, noted)?;

        // This bundle has another ID, and a layer that gpushim has never written to.
        detach(&second, &format!("restore --image-path {}/checkpoint", first.dir.display()))?;
        assert_eq!(look(&second)?, before);
        Ok(())
    });
}

#[test]
fn a_container_that_could_not_be_restored_is_not_stopped() {
    on_host(Pairs4, || {
        criu::install()?;
        let with_rdma = job("gpus=0 rdma=all")?;
        let with_interface = asking(&format!("net={FAST_INTERFACE}"))?;
        with_interface.script("sleep 600")?;
        for (bundle, cause) in [(&with_rdma, "RDMA"), (&with_interface, "interfaces")] {
            detach(bundle, "run")?;
            assert_has(&checkpoint(bundle, "").fail()?, cause);
            assert_has(&run(&format!("gpushim state {}", bundle.id))?, "running");
            assert!(!bundle.dir.join("checkpoint").exists());
        }
        checkpoint(&with_rdma, "--leave-running").succeed()?;
        assert_not_restored(&job("gpus=0")?, &with_rdma, "RDMA")
    });
}

#[test]
fn a_container_that_asks_for_nothing_is_left_to_the_runtime() {
    on_host(Pairs4, || {
        criu::install()?;
        let bundle = job("")?;
        bundle.script(JOB)?;
        let config = fs::read(bundle.config_path())?;
        // The directory has been used for another container.
        write(bundle.dir.join("checkpoint/gpushim.json"), r#"{"gpus":["GPU-0"]}"#)?;
        detach(&bundle, "run")?;
        checkpoint(&bundle, "").succeed()?;
        detach(&bundle, "restore")?;
        assert_has(&run(&format!("gpushim state {}", bundle.id))?, "running");
        assert_eq!(fs::read(bundle.config_path())?, config);
        assert!(!bundle.dir.join("checkpoint/gpushim.json").exists());
        Ok(())
    });
}

#[test]
fn podman_restores_in_place_and_from_an_archive() {
    on_host(Pairs4, || {
        criu::install()?;
        podman::install(&job_image()?, None)?;
        run("gpushimctl install podman")?;
        run("gpushimctl generate")?;
        for (runtime, request) in [
            ("gpushim", "--annotation gpushim/gpus=2 --annotation gpushim/peers=all"),
            ("runc", "--device gpushim.io/gpu=2"),
        ] {
            let podman = |words: &str| podman(None, &format!("--runtime {runtime} {words}"));
            let look =
                || podman("exec job sh -ec").arg(LOOK.replace(" /etc/nvidia/*/*", "")).succeed();
            podman(&format!("run --detach --name job --network host {request} {IMAGE} job"))
                .succeed()?;
            let before = look()?;
            podman("container checkpoint job").succeed()?;
            podman("container restore job").succeed()?;
            assert_eq!(look()?, before);

            if runtime == "gpushim" {
                let archive = format!("{SCRATCH}/job.tar");
                podman(&format!("container checkpoint --leave-running --export {archive} job"))
                    .succeed()?;
                assert_eq!(look()?, before);
                podman("rm --force --time 0 job").succeed()?;
                podman(&format!("container restore --import {archive} --name job")).succeed()?;
                assert_eq!(look()?, before);
                // The imported container can also start afresh.
                podman("restart --time 0 job").succeed()?;
                assert_eq!(
                    podman("exec job probe").succeed()?.parse::<Report>()?.cuda,
                    uuids(Pairs4, &[2])
                );
            }
            podman("rm --force --time 0 job").succeed()?;
        }
        Ok(())
    });
}

#[test]
fn docker_starts_a_container_from_its_checkpoint() {
    on_host(Pairs4, || {
        criu::install()?;
        docker::configure()?;
        let mut settings: Value = serde_json::from_slice(&fs::read(docker::CONFIG)?)?;
        settings["experimental"] = true.into();
        write(docker::CONFIG, settings.to_string())?;
        run("gpushimctl install docker")?;
        docker::start_as_configured(&job_image()?)?;

        let start = "run --detach --name job --network host --runtime gpushim";
        docker(&format!("{start} --annotation gpushim/gpus=3 {IMAGE} job")).succeed()?;
        let look = || docker("exec job sh -ec").arg(LOOK).succeed();
        let before = look()?;
        docker("checkpoint create job first").succeed()?;
        docker("wait job").succeed()?;
        // Docker 26 cannot upload the checkpoint to containerd until that has collected its own copy.
        let mut outcome = Ok(String::new());
        wait_until("containerd takes the checkpoint", || {
            outcome = docker("start --checkpoint first job").succeed();
            !outcome.as_ref().is_err_and(|error| error.to_string().contains("already exists"))
        })?;
        outcome?;
        assert_eq!(look()?, before);
        Ok(())
    });
}
