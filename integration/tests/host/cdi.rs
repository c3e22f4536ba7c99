//! CDI spec files, and the edits that they make to a container.

use crate::support::*;

#[test]
fn every_kind_of_edit_reaches_the_container() {
    on_host(Plain, || {
        write("/run/vendor/data", "mounted")?;
        let spec = "\
cdiVersion: 0.7.0
kind: example.com/card
containerEdits:
  env: [CARDS=yes]
  hooks: [{hookName: createRuntime, path: /bin/sh, args: [sh, -c, 'env >> /run/vendor/hook']}]
devices:
  - name: first
    containerEdits:
      deviceNodes: [{path: /dev/card, hostPath: /dev/zero, type: c, major: 99}]
      mounts: [{hostPath: /run/vendor/data, containerPath: /data, options: [bind, ro]}]
  - name: second
    containerEdits: {additionalGids: [44]}
";
        write("/etc/cdi/card.yaml", spec)?;
        write("/var/run/cdi/torn.json", "{\"kind\": \"example.com/card")?;
        let bundle = asking("")?;
        bundle
            .annotate("cdi.k8s.io/a", "example.com/card=first, example.com/card=second")?
            .env("FROM_IMAGE=1")?;
        let output =
            bundle.script("echo $CARDS $(cat /data) $(stat -c %t:%T /dev/card) $(id -G)")?.run()?;
        assert_eq!(output, "yes mounted 1:5 0 44\n");
        let hook_env = fs::read_to_string("/run/vendor/hook")?;
        assert_eq!(
            (hook_env.matches("PATH=").count(), hook_env.contains("FROM_IMAGE")),
            (1, false)
        );
        Ok(())
    });
}

fn gpu_spec(node: &str) -> Result<()> {
    let edits = json!({ "env": ["FROM_SPEC=1"], "deviceNodes": [{ "path": node, "type": "c", "major": 195, "minor": 9 }] });
    let spec = json!({ "cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{ "name": "0", "containerEdits": edits }] });
    write("/etc/cdi/nvidia.json", spec.to_string())
}

#[test]
fn a_spec_file_wins_and_the_gpu_that_it_brings_is_an_own_gpu() {
    on_host(Pairs4, || {
        gpu_spec("/dev/nvidia2")?;
        let report =
            asking("peers=nvlink")?.annotate("cdi.k8s.io/a", "nvidia.com/gpu=0")?.probe()?;
        assert_eq!((report.gpu_minors(), report.var("FROM_SPEC")), (vec![2, 3], Some("1")));
        assert_eq!(report.cuda, uuids(Pairs4, &[3]));

        act_as_daemon("slurmstepd")?;
        let in_job = asking("")?;
        in_job
            .env("SLURM_JOB_ID=1")?
            .env("CUDA_VISIBLE_DEVICES=0")?
            .annotate("cdi.k8s.io/a", "nvidia.com/gpu=0")?;
        assert_refused(&in_job, "is not a GPU that this caller may have")?;

        gpu_spec("/dev/nvidia9")?;
        assert_refused(
            asking("")?.env("NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=0")?,
            "/dev/nvidia9 is missing",
        )
    });
}

#[test]
fn net_devices_move_or_are_refused() {
    on_host(Plain, || {
        let edits = json!({ "netDevices": [{ "hostInterfaceName": "spare", "name": "moved" }] });
        let spec = json!({ "cdiVersion": "1.1.0", "kind": "example.com/nic", "devices": [{ "name": "a", "containerEdits": edits }] });
        write("/etc/cdi/nic.json", spec.to_string())?;
        run("ip link add spare type veth peer name other")?;
        let bundle = asking("")?;
        bundle.annotate("cdi.k8s.io/a", "example.com/nic=a")?.script("ip link")?;
        configure("runtimes = ['true']")?;
        assert_refused(&bundle, "netDevices")?;
        assert_has(&bundle.command(&format!("{} run", shim_for("youki")?)).succeed()?, "moved");
        Ok(())
    });
}

#[test]
fn a_cached_spec_gives_the_same_edit_and_never_outlives_its_text() {
    on_host(Plain, || {
        let spec = |value| {
            let node =
                "{path: /dev/x, hostPath: /dev/zero, fileMode: 0640, permissions: r, gid: 0}";
            let edits = format!(
                "{{env: [A={value}], deviceNodes: [{node}], additionalGids: [7], intelRdt: {{}}}}"
            );
            format!(
                "cdiVersion: 0.7.0\nkind: a.b/c\ndevices: [{{name: 0, containerEdits: {edits}}}]\n"
            )
        };
        let edited = || {
            let bundle = asking("")?;
            edit_only(bundle.annotate("cdi.k8s.io/a", "a.b/c=0")?)?;
            // The poststop hook has a hash of the variables.
            bundle.edit(|config| config["hooks"] = Value::Null)?;
            anyhow::Ok(bundle.config()?.to_string().replace(&bundle.id, ""))
        };
        write("/etc/cdi/a.yaml", spec(1))?;
        let first = edited()?;
        let entry = format!("/run/gpushim/specs/{}", names("/run/gpushim/specs").concat());
        let stored = fs::metadata(&entry)?.modified()?;
        assert_eq!((edited()?, fs::metadata(&entry)?.modified()?), (first.clone(), stored));

        fs::write("/etc/cdi/a.yaml", spec(2))?;
        assert_eq!(edited()?, first.replace("A=1", "A=2"));
        fs::write(&entry, &fs::read(&entry)?[..spec(2).len() + 20])?;
        assert_eq!(edited()?, first.replace("A=1", "A=2"));

        for claim in 0..40 {
            run("rm -r /etc/cdi")?;
            write(format!("/etc/cdi/claim{claim}.yaml"), spec(1))?;
            assert_eq!(edited()?, first);
        }
        assert!(names("/run/gpushim/specs").len() <= 16);
        Ok(())
    });
}
