//! Which NVIDIA GPUs a container gets, and which of them CUDA sees.

use crate::support::*;

#[test]
fn an_index_counts_in_pci_order_whatever_the_minor() {
    on_host(Nvswitch8, || {
        let gpu = &Nvswitch8.machine().gpus[4];
        for name in ["4", " 4, 4,", &gpu.uuid[..9], &gpu.uuid.to_uppercase(), &gpu.pci] {
            let report = asking("")?.annotate("GPUshim/GPUs", name)?.probe()?;
            assert_eq!(
                (report.gpu_minors(), report.var("CUDA_VISIBLE_DEVICES")),
                (vec![6], None),
                "{name}"
            );
            assert_eq!(report.cuda, uuids(Nvswitch8, &[4]));
            assert_eq!(report.shm_bytes, 64 << 20);
        }
        Ok(())
    });
}

#[test]
fn peers_open_and_stay_hidden_from_cuda() {
    on_host(Nvswitch8, || {
        let report = asking("gpus=1-2 peers=nvlink")?.probe()?;
        assert_eq!(report.gpu_minors(), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(report.cuda, uuids(Nvswitch8, &[1, 2]));
        assert_eq!(report.var("CUDA_DEVICE_ORDER"), Some("PCI_BUS_ID"));
        assert!(report.shm_bytes > 64 << 20);
        Ok(())
    });
}

#[test]
fn the_vendors_variable_works_and_an_annotation_beats_it() {
    on_host(Pairs4, || {
        for (value, cuda) in [
            ("all", uuids(Pairs4, &[0, 1, 2, 3])),
            ("2,2", uuids(Pairs4, &[2])),
            ("0,nvidia.com/gpu=3", uuids(Pairs4, &[0, 3])),
            ("none", uuids(Pairs4, &[])),
            ("void", None),
            ("", None),
        ] {
            let bundle = asking("")?;
            bundle
                .env("NVIDIA_VISIBLE_DEVICES=1")?
                .env(&format!("NVIDIA_VISIBLE_DEVICES={value}"))?;
            assert_eq!(bundle.probe()?.cuda, cuda, "{value}");
        }
        for (key, value, cuda) in [
            ("gpushim/gpus", "1", uuids(Pairs4, &[1])),
            ("gpushim/gpus", "none", None),
            ("cdi.k8s.io/a", "nvidia.com/gpu=2", uuids(Pairs4, &[2])),
        ] {
            assert_eq!(
                asking("")?.env("NVIDIA_VISIBLE_DEVICES=all")?.annotate(key, value)?.probe()?.cuda,
                cuda
            );
        }
        Ok(())
    });
}

#[test]
fn the_caller_can_ask_through_its_own_environment() {
    on_host(Pairs4, || {
        let run = |bundle: Bundle| {
            bundle.command("gpushim run").env("GPUSHIM_GPUS", "3").succeed()?.parse::<Report>()
        };
        assert_eq!(run(asking("")?)?.cuda, uuids(Pairs4, &[3]));
        assert_eq!(run(asking("gpus=0")?)?.cuda, uuids(Pairs4, &[0]));
        Ok(())
    });
}

#[test]
fn a_gpu_that_the_engine_gave_is_an_own_gpu() {
    on_host(Pairs4, || {
        let bundle = asking("peers=nvlink")?;
        add_device(bundle.env("NVIDIA_VISIBLE_DEVICES=void")?, "/dev/nvidia0", true)?;
        let report = bundle.probe()?;
        assert_eq!((report.gpu_minors(), report.cuda), (vec![0, 1], uuids(Pairs4, &[1])));
        assert_eq!(bundle.config()?["linux"]["devices"].to_string().matches("nvidia0").count(), 1);
        Ok(())
    });
}

#[test]
fn a_privileged_container_computes_only_on_what_it_asked_for() {
    on_host(Nvswitch8, || {
        let bundle = asking("gpus=6 rdma=nearest")?;
        make_privileged(&bundle)?;
        let report = bundle.env("UCX_NET_DEVICES=mine")?.probe()?;
        assert_eq!((report.gpu_minors().len(), &report.cuda), (8, &uuids(Nvswitch8, &[6])));
        assert_eq!(
            (report.var("NCCL_IB_HCA"), report.var("UCX_NET_DEVICES")),
            (Some("=mlx5_4:1"), Some("mine"))
        );
        Ok(())
    });
}

#[test]
fn a_job_gets_its_allocation_and_no_more() {
    on_host(Pairs4, || {
        act_as_daemon("slurmstepd")?;
        let job = |requests: &str, allocated: &str| {
            let bundle = asking(requests)?;
            bundle.env("SLURM_JOB_ID=7")?.env(&format!("CUDA_VISIBLE_DEVICES={allocated}"))?;
            anyhow::Ok(bundle)
        };
        assert_eq!(job("", "3,2")?.probe()?.cuda, uuids(Pairs4, &[3, 2]));
        assert_eq!(job("gpus=0", "2,3")?.probe()?.cuda, uuids(Pairs4, &[2]));
        assert_eq!(job("", "")?.env("NVIDIA_VISIBLE_DEVICES=all")?.probe()?.open, [""; 0]);
        assert_refused(&job("gpus=2", "2,3")?, "this job holds 2 GPUs (0,1)")
    });
}

#[test]
fn systemd_can_find_the_device_nodes_that_we_add() {
    on_host(Pairs4, || {
        asking("gpus=0")?
            .command(&format!("{} --systemd-cgroup create", shim_for("true")?))
            .succeed()?;
        assert_eq!(fs::read_link("/dev/char/195:1")?, Path::new("/dev/nvidia1"));
        Ok(())
    });
}
