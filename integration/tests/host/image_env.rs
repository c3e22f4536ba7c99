//! What an image's environment and annotations can ask for, and what they cannot.

use gpushim_integration::docker::{self, IMAGE, docker};
use gpushim_integration::podman::{self, podman};

use crate::support::*;

/// Defines `example.com/fuse=0`, which sets `FROM_SPEC`.
fn write_sites_spec() -> Result<()> {
    let devices = json!([{ "name": "0", "containerEdits": { "env": ["FROM_SPEC=1"] } }]);
    let spec = json!({ "cdiVersion": "0.5.0", "kind": "example.com/fuse", "devices": devices });
    write("/etc/cdi/fuse.json", spec.to_string())
}

#[test]
fn an_image_that_was_committed_in_a_job_makes_no_job() {
    on_host(Pairs4, || {
        docker::start(&image::small()?)?;
        let job = "--env SLURM_JOB_ID=7 --env CUDA_VISIBLE_DEVICES=2,3";
        docker(&format!("create --name old {job} {IMAGE} probe")).succeed()?;
        docker("commit old committed").succeed()?;
        let run = |options: &str| {
            let output =
                docker(&format!("run --rm --runtime gpushim {options} committed")).output()?;
            let report: Report = String::from_utf8(output.stdout)?.parse()?;
            anyhow::Ok((report, String::from_utf8(output.stderr)?))
        };
        let (report, warning) = run("")?;
        assert_eq!(report.open, [""; 0]);
        assert_has(&warning, "SLURM_JOB_ID=7 is only in the container's environment");
        for (options, expected) in [
            ("--gpus all", &[2, 3][..]),
            ("--gpus device=1", &[1]),
            ("--annotation gpushim/gpus=0", &[0]),
        ] {
            let (report, warning) = run(options)?;
            assert_eq!(report.cuda, uuids(Pairs4, expected), "{options}");
            assert_has(&warning, "the job SLURM_JOB_ID=7 in the container's environment");
        }
        Ok(())
    });
}

#[test]
fn a_variable_names_no_cdi_device_but_the_vendors() {
    on_host(Pairs4, || {
        write_sites_spec()?;
        run("gpushimctl generate")?;
        for name in ["example.com/fuse=0", "gpushim.io/rdma=all", "k8s.gpu.nvidia.com/claim=a"] {
            let bundle = asking("")?;
            bundle.env(&format!("NVIDIA_VISIBLE_DEVICES=1,{name}"))?;
            let (report, warning) = probe_with_warnings(&bundle)?;
            assert_eq!((report.var("FROM_SPEC"), report.rdma_nodes()), (None, vec![]));
            assert_eq!(report.cuda, uuids(Pairs4, &[1]));
            assert_has(&warning, &format!("use the annotation cdi.k8s.io/device={name}"));
        }
        let asked = asking("")?.annotate("cdi.k8s.io/device", "example.com/fuse=0")?.probe()?;
        assert_eq!(asked.var("FROM_SPEC"), Some("1"));
        Ok(())
    });
}

#[test]
fn a_user_who_declines_gpus_gets_none_of_what_the_image_asks_for() {
    on_host(Pairs4, || {
        host::char_device("/dev/gdrdrv", 124, 0)?;
        let bundle = asking("gpus=none")?;
        for variable in [
            "NVIDIA_VISIBLE_DEVICES=all",
            "NVIDIA_MOFED=enabled",
            "NVIDIA_GDRCOPY=enabled",
            "MELLANOX_VISIBLE_DEVICES=all",
        ] {
            bundle.env(variable)?;
        }
        assert_eq!(bundle.probe()?.open, [""; 0]);

        let (report, warning) =
            probe_with_warnings(asking("")?.env("MELLANOX_VISIBLE_DEVICES=all")?)?;
        assert_eq!(report.open, [""; 0]);
        assert_has(&warning, "use gpushim/rdma");
        Ok(())
    });
}

#[test]
fn gpushims_own_variables_in_an_image_give_nothing() {
    on_host(Pairs4, || {
        for key in ["GPUS", "PEERS", "RDMA", "NET", "MPS"] {
            let variable = format!("GPUSHIM_{key}");
            assert_refused(asking("")?.env(&format!("{variable}=all"))?, &variable)?;
        }
        write("/tmp/other.toml", "[defaults]\nrdma = 'all'")?;
        let bundle = asking("gpus=1")?;
        for variable in ["GPUSHIM_GPUS=all", "GPUSHIM_CONFIG=/tmp/other.toml", "GPUSHIM_LOG=debug"]
        {
            bundle.env(variable)?;
        }
        let (report, log) = probe_with_warnings(&bundle)?;
        assert_eq!((report.rdma_nodes(), &*log), (vec![], ""));
        assert_eq!(report.cuda, uuids(Pairs4, &[1]));
        Ok(())
    });
}

/// Replaces `IMAGE` with a copy whose manifest has these annotations.
fn annotate_image(annotations: Value) -> Result<()> {
    let dir = scratch_dir("layout")?;
    podman(None, &format!("push --compression-format gzip {IMAGE} oci:{}", dir.display()))
        .succeed()?;
    let read =
        |path: String| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(dir.join(path))?)?);
    let mut index = read("index.json".into())?;
    let digest = index["manifests"][0]["digest"].as_str().context("no manifest")?;
    let mut manifest: Value = read(format!("blobs/{}", digest.replace(':', "/")))?;
    manifest["annotations"] = annotations;
    let (text, file) = (manifest.to_string(), dir.join("manifest"));
    write(&file, &text)?;
    let sum = command("sha256sum").arg(&file).succeed()?[..64].to_owned();
    fs::rename(file, dir.join("blobs/sha256").join(&sum))?;
    index["manifests"][0]["digest"] = format!("sha256:{sum}").into();
    index["manifests"][0]["size"] = text.len().into();
    write(dir.join("index.json"), index.to_string())?;
    podman(None, "rmi --all").succeed()?;
    let id = podman(None, &format!("pull --quiet oci:{}", dir.display())).succeed()?;
    podman(None, &format!("tag {} {IMAGE}", id.trim())).succeed().map(drop)
}

#[test]
fn the_annotations_that_podman_copies_from_an_image_ask_for_nothing() {
    on_host(Pairs4, || {
        write_sites_spec()?;
        podman::install(&image::small()?, None)?;
        annotate_image(json!({
            "GPUSHIM/gpus": "2",
            "gpushim/peers": "all",
            "gpushim/rdma": "all",
            "cdi.k8s.io/a": "example.com/fuse=0",
            "io.container.manager": "other",
        }))?;
        let start = |options: &str| {
            podman(
                None,
                &format!("--runtime /usr/local/bin/gpushim run --rm {options} {IMAGE} probe"),
            )
        };
        // Podman attaches too late to be sure of showing a warning, but its log has it.
        let logged = "--runtime /usr/local/bin/gpushim run --name logged --log-driver k8s-file";
        let report: Report = podman(None, &format!("{logged} {IMAGE} probe")).succeed()?.parse()?;
        assert_eq!((report.var("FROM_SPEC"), report.open.len()), (None, 0));
        let log = podman(None, "logs logged").output()?.stderr;
        assert_has(&String::from_utf8(log)?, "gpushim/rdma is ignored");
        podman(None, "rm logged").succeed()?;
        for (options, opened) in [
            ("--annotation gpushim/gpus=1", 1),
            ("--env NVIDIA_VISIBLE_DEVICES=1", 1),
            ("--annotation gpushim/gpus=1 --annotation gpushim/peers=All", 4),
        ] {
            let report: Report = start(options).succeed()?.parse()?;
            assert_eq!((report.gpu_minors().len(), report.rdma_nodes()), (opened, vec![]));
            assert_eq!(report.cuda, uuids(Pairs4, &[1]));
        }
        assert_has(&start("--env NVIDIA_VISIBLE_DEVICES=all").fail()?, "GPUSHIM/gpus=2");

        let settings = "[storage]\ndriver = 'vfs'\nrunroot = '/run/other'\ngraphroot = '/run/sim/other'\n\
                        [storage.options]\nadditionalimagestores = ['/var/lib/containers']\n";
        let original = fs::read("/etc/containers/storage.conf")?;
        write("/etc/containers/storage.conf", settings)?;
        let report: Report = start("--annotation gpushim/gpus=1").succeed()?.parse()?;
        assert_eq!((report.gpu_minors().len(), report.rdma_nodes()), (1, vec![]));
        write("/etc/containers/storage.conf", original)?;

        annotate_image(json!({
            "io.container.manager": "other",
            "io.kubernetes.cri.container-type": "sandbox",
        }))?;
        assert_has(&start("--annotation gpushim/gpus=1").fail()?, "Podman or a job starts it");
        Ok(())
    });
}
