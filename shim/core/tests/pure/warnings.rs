//! Which shortfalls are warnings, which are errors, and what `[defaults]` gives.

use gpushim_core::facts::rdma::LinkLayer::{Ethernet, InfiniBand};
use gpushim_core::wire::decision::{Decision, WARNINGS_VARIABLE, join_warnings, split_warnings};
use proptest::prelude::*;

use crate::support::*;

const OFFER: &str = "[[network]]\ninterface = 'net0'\nsubnet = '10.200.0.0/16'\n\
                     [[network]]\ninterface = 'net1'\nsubnet = '10.201.0.0/16'";

fn warned(scenario: Scenario) -> String {
    warnings(&scenario.plan().expect("a plan"))
}

fn with_terminal(mut scenario: Scenario) -> Scenario {
    scenario.bundle["process"]["terminal"] = true.into();
    scenario
}

fn without_nvlink() -> Scenario {
    let mut scenario = Scenario::new();
    scenario.inventory.gpus.iter_mut().for_each(|gpu| gpu.info.links.clear());
    scenario
}

fn roce_host(defaults: &str) -> Scenario {
    let rdma_devices = vec![rdma_device(0, 0, Ethernet), rdma_device(1, 3, Ethernet)];
    Scenario { rdma_devices, ..Scenario::new() }.configure(&format!("{defaults}\n{OFFER}"))
}

#[test]
fn peers_that_give_nothing_are_a_warning_or_an_error_only_if_the_user_asked() {
    let asking = || without_nvlink().ask("gpus=0 peers=nvlink");
    assert!(warned(asking()).contains("no other GPU is linked"));
    with_terminal(asking()).assert_refused("no other GPU is linked");
    let by_default = without_nvlink().ask("gpus=0").configure("[defaults]\npeers = 'nvlink'");
    assert_eq!(warned(with_terminal(by_default)), "");
}

#[test]
fn a_container_with_no_possible_peer_loses_nothing() {
    assert_eq!(warned(with_terminal(Scenario::new().ask("gpus=0,1 peers=nvlink"))), "");
    for gpus in ["CUDA_VISIBLE_DEVICES=0 SLURM_STEP_GPUS=0", "CUDA_VISIBLE_DEVICES="] {
        let job =
            without_nvlink().ask("peers=nvlink").caller_env(&format!("SLURM_JOB_ID=1 {gpus}"));
        assert_eq!(warned(with_terminal(job)), "");
    }
}

#[test]
fn an_empty_allocation_refuses_the_users_key_but_not_the_images_variable() {
    let job = || with_terminal(Scenario::new().caller_env("SLURM_JOB_ID=1"));
    job().ask("gpus=all").assert_refused("the allocation is empty");
    let plan = job().env("NVIDIA_VISIBLE_DEVICES=all").plan().unwrap();
    assert!(env_of(&plan, WARNINGS_VARIABLE).unwrap().contains("the allocation is empty"));
}

#[test]
fn another_containers_warnings_are_cleared() {
    let plan = Scenario::new().ask("gpus=0").env("GPUSHIM_WARNINGS=old").plan().unwrap();
    assert_eq!(env_of(&plan, WARNINGS_VARIABLE), Some(""));
}

#[test]
fn a_dead_device_is_a_warning_for_the_gpus_that_would_have_had_it() {
    let host = |requests| {
        let mut scenario = Scenario::new().ask(requests);
        scenario.rdma_devices[0].ports[0].active = false;
        // A spare port, which is beside no GPU.
        scenario.rdma_devices.push(rdma_device(4, 7, Ethernet));
        scenario.rdma_devices[4].ports[0].active = false;
        warned(scenario)
    };
    for requests in ["gpus=0 rdma=nearest", "gpus=1 rdma=auto", "gpus=7 rdma=all"] {
        let warnings = host(requests);
        assert!(
            warnings.contains("mlx5_0 is left out") && !warnings.contains("mlx5_4"),
            "{warnings}"
        );
    }
    assert_eq!([host("gpus=2 rdma=nearest"), host("gpus=0 rdma=mlx5_1")], ["", ""]);
}

#[test]
fn a_variable_that_keeps_nccl_off_the_chosen_devices_is_a_warning() {
    let with = |entry| warned(Scenario::new().ask("gpus=2 rdma=nearest").env(entry));
    for list in ["", "mlx5", "=mlx5_0:1,mlx5_1:1", "^mlx5_0", "^=mlx5"] {
        assert_eq!(
            warned(Scenario::new().ask("gpus=2 rdma=nearest").env(&format!("NCCL_IB_HCA={list}"))),
            ""
        );
    }
    for entry in ["NCCL_IB_HCA==mlx5", "NCCL_IB_HCA=^mlx5", "NCCL_IB_HCA=ibp", "NCCL_IB_DISABLE=1"]
    {
        assert!(with(entry).starts_with("NCCL will not use"), "{entry}");
    }
    let named = roce_host("").ask("net=net0").env("NCCL_SOCKET_IFNAME=eth0");
    assert!(warned(named).starts_with("NCCL will not use net0"));
}

#[test]
fn roce_keeps_its_interface_beside_a_default_list_and_warns_of_the_users_list() {
    let plan = roce_host("[defaults]\nnet = 'net1'").ask("gpus=0 rdma=nearest").plan().unwrap();
    let parents: Vec<_> = plan.interfaces.iter().map(|link| &*link.parent).collect();
    assert_eq!(
        (parents, env_of(&plan, "NCCL_SOCKET_IFNAME")),
        (vec!["net1", "net0"], Some("=net1"))
    );
    assert!(warned(roce_host("").ask("gpus=0 rdma=nearest net=net1")).contains("leaves out net0"));
    let plan = roce_host("[defaults]\nnet = 'none'").ask("gpus=0 rdma=nearest").plan().unwrap();
    assert_eq!((plan.rdma.len(), plan.interfaces.len()), (1, 0));
}

#[test]
fn a_default_of_nearest_never_costs_a_container_its_infiniband() {
    let host = |requests| {
        let rdma_devices = vec![rdma_device(0, 0, InfiniBand)];
        let scenario = Scenario { rdma_devices, ..Scenario::new() }.ask(requests);
        scenario.configure("[defaults]\nrdma = 'auto'\nnet = 'nearest'").plan().unwrap()
    };
    let plan = host("gpus=0");
    assert!(plan.rdma.len() == 1 && warnings(&plan).contains("net0 is not listed"));
    assert_eq!(warnings(&host("gpus=0 rdma=none")), "");
}

proptest! {
    #[test]
    fn a_terminal_never_loses_a_warning(request in AnyGpuRequest::strategy(), rdma in "none|auto|nearest") {
        let scenario = || {
            let host = Scenario { rdma_devices: vec![rdma_device(0, 0, Ethernet)], ..without_nvlink() };
            request.add_to(host).configure(&format!("[defaults]\nrdma = '{rdma}'"))
        };
        if let (Ok(piped), Ok(terminal)) = (scenario().plan(), with_terminal(scenario()).plan()) {
            prop_assert_eq!(env_of(&piped, WARNINGS_VARIABLE), None);
            let value = env_of(&terminal, WARNINGS_VARIABLE).unwrap_or_default();
            let shown: Vec<_> = split_warnings(value).iter().map(ToString::to_string).collect();
            prop_assert_eq!(shown.join("\n"), warnings(&piped));
        }
    }

    #[test]
    fn the_variable_is_one_line_with_each_warning(texts in prop::collection::vec("[a-z:| \n\0é]{1,30}", 0..5)) {
        let decisions: Vec<_> = texts.iter().map(|text| Decision::from_warning(text)).collect();
        prop_assert!(decisions.iter().map(ToString::to_string).eq(texts.iter().cloned()));
        let value = join_warnings(&decisions);
        prop_assert!(!value.contains(char::is_control));
        prop_assert_eq!(split_warnings(&value).len(), texts.len());
    }
}
