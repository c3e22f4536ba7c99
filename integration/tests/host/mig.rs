//! MIG devices: their names, their device nodes and changes to them.

use crate::support::*;

/// Returns what `Report::cuda` holds for these MIG devices of GPU 1.
fn mig_uuids(indices: &[usize]) -> Option<Vec<String>> {
    let devices = &Mig4.machine().gpus[1].mig;
    Some(indices.iter().map(|index| devices[*index].uuid.replace("MIG", "GPU")).collect())
}

#[test]
fn a_mig_device_comes_with_its_parent_and_its_two_capabilities() {
    on_host(Mig4, || {
        let gpu = &Mig4.machine().gpus[1];
        let spellings = [
            "1:1".into(),
            gpu.mig[1].uuid.clone(),
            gpu.mig[1].uuid[..10].to_lowercase(),
            format!("MIG-{}/8/0", gpu.uuid),
            "nvidia.com/gpu=1:1".into(),
        ];
        for name in spellings {
            let report = asking("")?.env(&format!("NVIDIA_VISIBLE_DEVICES={name}"))?.probe()?;
            assert_eq!((report.gpu_minors(), &report.cuda), (vec![0], &mig_uuids(&[1])), "{name}");
            let caps: Vec<_> = report.open.iter().filter(|node| node.contains("caps")).collect();
            assert_eq!(caps, ["/dev/nvidia-caps/nvidia-cap75", "/dev/nvidia-caps/nvidia-cap76"]);
        }
        assert_eq!(asking("gpus=1")?.probe()?.cuda, mig_uuids(&[0, 1, 2]));
        assert_eq!(asking("gpus=2")?.probe()?.cuda, uuids(Mig4, &[2]));
        assert_eq!(asking("gpus=0 peers=all")?.probe()?.gpu_minors(), [1, 2, 3]);
        assert_eq!(asking("gpus=1:0 peers=all")?.probe()?.gpu_minors(), [0]);
        assert_refused(&asking("gpus=1:3")?, "6 GPUs (0,1:0,1:1,1:2,2,3)")?;
        assert_refused(&asking("gpus=0:0")?, "there is no GPU 0:0")
    });
}

#[test]
fn a_jobs_mig_device_is_named_by_uuid_and_bounds_the_request() {
    on_host(Mig4, || {
        act_as_daemon("slurmstepd")?;
        let uuid = &Mig4.machine().gpus[1].mig[2].uuid;
        let job = |requests| {
            let bundle = asking(requests)?;
            bundle.env("SLURM_JOB_ID=7")?.env(&format!("CUDA_VISIBLE_DEVICES={uuid}"))?;
            anyhow::Ok(bundle)
        };
        let report = job("gpus=0")?.probe()?;
        assert_eq!(
            (report.var("CUDA_VISIBLE_DEVICES"), &report.cuda),
            (Some(&**uuid), &mig_uuids(&[2]))
        );
        assert_refused(job("")?.env("NVIDIA_VISIBLE_DEVICES=1:0")?, "this job holds 1 GPU (1:2)")
    });
}

#[test]
fn a_change_of_mig_devices_needs_no_command() {
    on_host(Mig4, || {
        assert_eq!(asking("gpus=1:0")?.probe()?.cuda, mig_uuids(&[0]));
        let reconfigure =
            |machine| driver::describe(&machine).and_then(|()| driver::list_capabilities(&machine));
        let mut machine = Mig4.machine();
        machine.gpus[1].mig.remove(0);
        reconfigure(machine)?;
        assert_eq!(asking("gpus=1:0")?.probe()?.cuda, mig_uuids(&[1]));
        reconfigure(Pairs4.machine())?;
        assert_eq!(asking("gpus=1")?.probe()?.cuda, uuids(Pairs4, &[1]));
        Ok(())
    });
}
