//! Which RDMA devices a container gets, and its memlock limit.

use crate::support::*;

#[test]
fn each_gpu_gets_the_device_on_its_own_switch() {
    on_host(Nvswitch8, || {
        for (index, nic) in Nvswitch8.machine().nics.iter().take(8).enumerate() {
            let report = asking(&format!("gpus={index} rdma=nearest"))?.probe()?;
            assert_eq!(report.rdma_nodes(), ["rdma_cm", &format!("uverbs{}", nic.uverbs)]);
            assert_eq!((report.var("NCCL_IB_HCA"), report.interfaces.len()), (None, 0));
        }
        Ok(())
    });
}

#[test]
fn a_port_that_is_down_or_fenced_off_is_passed_over() {
    on_host(Nvswitch8, || {
        write("/sys/class/infiniband/mlx5_2/ports/1/state", "1: DOWN\n")?;
        assert_eq!(asking("gpus=0 rdma=nearest")?.probe()?.rdma_nodes(), ["rdma_cm", "uverbs0"]);
        assert_refused(&asking("rdma=MLX5_2")?, "mlx5_2 has no active port")?;

        configure("[rdma]\ndevices = ['mlx5_1?']")?;
        assert_eq!(asking("rdma=all")?.probe()?.rdma_nodes(), ["rdma_cm", "uverbs3", "uverbs8"]);
        assert_refused(&asking("rdma=mlx5_0")?, "mlx5_0 is not allowed")
    });
}

#[test]
fn memlock_rises_unless_the_bundle_sets_it() {
    on_host(Nvswitch8, || {
        use nix::sys::resource::{Resource, getrlimit, setrlimit};
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        setrlimit(Resource::RLIMIT_MEMLOCK, 4096, hard)?;
        assert_eq!(asking("gpus=0")?.probe()?.memlock, 4096);
        assert!(asking("rdma=mlx5_0")?.probe()?.memlock >= hard);
        let limit = json!({ "type": "RLIMIT_MEMLOCK", "soft": 8192, "hard": 8192 });
        assert_eq!(asking("rdma=mlx5_0")?.push("/process/rlimits", limit)?.probe()?.memlock, 8192);
        Ok(())
    });
}

#[test]
fn the_default_applies_to_containers_with_a_gpu_where_it_can_work() {
    on_host(Pairs4, || {
        configure("[defaults]\nrdma = 'auto'")?;
        assert_eq!(asking("gpus=0")?.probe()?.rdma_nodes(), ["rdma_cm", "uverbs0"]);
        let by_engine = asking("")?;
        add_device(&by_engine, "/dev/nvidia0", true)?;
        assert_eq!(by_engine.probe()?.rdma_nodes(), ["rdma_cm", "uverbs0"]);
        assert_eq!(asking("")?.probe()?.open, [""; 0]);
        assert_eq!(asking("gpus=0 rdma=none")?.probe()?.rdma_nodes(), [""; 0]);

        write(host::CONFIG, "[defaults]\nrdma = 'auto'")?;
        assert_eq!(asking("gpus=0")?.probe()?.rdma_nodes(), [""; 0]);
        Ok(())
    });
}

#[test]
fn roce_without_its_interface_is_refused() {
    on_host(Pairs4, || {
        write(host::CONFIG, "")?;
        assert_refused(
            &asking("rdma=nearest")?,
            "enp94s0f1np1 is not listed; add it as a [[network]]",
        )?;
        assert_refused(&asking("rdma=auto net=nearest")?, "is not listed")?;
        assert_eq!(asking("rdma=nearest net=none")?.probe()?.rdma_nodes(), ["rdma_cm", "uverbs0"]);

        write("/sys/module/ib_core/parameters/netns_mode", "N\n")?;
        assert_refused(&asking("rdma=nearest net=none")?, "rdma system set netns shared")
    });
}
