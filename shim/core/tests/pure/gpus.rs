//! Own GPUs and peers, for a caller with no scheduler.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use crate::support::*;

fn with_shuffled_minors(minors: &[u32]) -> Scenario {
    Scenario { inventory: nvidia_gpus(minors), ..Scenario::new() }
}

fn minors() -> impl Strategy<Value = Vec<u32>> {
    Just((0..GPU_COUNT as u32).collect::<Vec<_>>()).prop_shuffle()
}

#[test]
fn a_container_that_asks_for_nothing_gets_nothing() {
    for scenario in [
        Scenario::new(),
        Scenario::new().ask("gpus=none").env("NVIDIA_VISIBLE_DEVICES=all"),
        Scenario::new().env("NVIDIA_VISIBLE_DEVICES=void CUDA_VISIBLE_DEVICES=0"),
        Scenario::new().configure("[defaults]\nrdma = 'auto'"),
    ] {
        assert!(scenario.plan().unwrap().changes_nothing(), "{}", scenario.bundle);
    }
}

#[test]
fn none_in_nvidias_variable_gives_the_driver_and_no_gpu() {
    let scenario = Scenario::new().env("NVIDIA_VISIBLE_DEVICES=none");
    let plan = scenario.plan().unwrap();
    assert!(plan.driver.is_some() && scenario.added_gpus(&plan).is_empty());
}

#[test]
fn a_gpu_from_the_engine_is_an_own_gpu_and_is_not_added_again() {
    let scenario = Scenario::new().ask("peers=nvlink");
    let node = scenario.inventory.gpus[3].node.clone();
    let scenario = scenario.with_device(&node);
    let plan = scenario.plan().unwrap();
    assert_eq!((scenario.added_gpus(&plan), scenario.computes_on(&plan)), (vec![2], vec![3]));
}

#[test]
fn while_a_gpu_has_failed_the_others_can_only_be_named_by_uuid_or_address() {
    let failed = |requests| {
        let mut scenario = Scenario::new().ask(requests);
        scenario.inventory.gpus.remove(1);
        scenario.inventory.driver.as_mut().unwrap().failure = Some("GPU 1 has failed".into());
        scenario
    };
    failed("gpus=2").assert_refused("name the other GPUs by UUID");
    failed("gpus=all").assert_refused("name the other GPUs by UUID");
    let plan = failed("gpus=GPU-a2 peers=nvlink").plan().unwrap();
    assert_eq!(env_of(&plan, "CUDA_VISIBLE_DEVICES"), Some("GPU-a2"));
}

proptest! {
    #[test]
    fn cuda_uses_the_own_gpus_and_only_peers_open_beside_them(
        minors in minors(),
        own in some_gpus(),
        spelling in 0..3,
        peers in select(vec!["none", "nvlink", "all"]),
    ) {
        let name = |gpu: &usize| match spelling {
            0 => gpu.to_string(),
            1 => format!("gpu-A{gpu}"),
            _ => address(*gpu).to_string(),
        };
        let names: Vec<_> = own.iter().rev().map(name).collect();
        let variables = format!("GPUSHIM_GPUS={} GPUSHIM_PEERS={peers}", names.join(","));
        let scenario = with_shuffled_minors(&minors).caller_env(&variables);
        let plan = scenario.plan().unwrap();
        let is_peer = |gpu: &usize| peers == "all" || (peers == "nvlink" && own.contains(&(gpu ^ 1)));
        let open: Vec<_> = (0..GPU_COUNT).filter(|gpu| own.contains(gpu) || is_peer(gpu)).collect();
        prop_assert_eq!(scenario.added_gpus(&plan), open);
        prop_assert_eq!(scenario.computes_on(&plan), own);
    }

    #[test]
    fn a_users_cuda_visible_devices_names_the_same_gpus_with_and_without_peers(
        minors in minors(),
        (own, picks) in some_gpus().prop_flat_map(|own| {
            let picks = subsequence((0..own.len()).collect::<Vec<_>>(), 1..=own.len()).prop_shuffle();
            (Just(own), picks)
        }),
        peers in select(vec!["none", "all"]),
    ) {
        let scenario = with_shuffled_minors(&minors)
            .ask(&format!("gpus={} peers={peers}", list(&own)))
            .env(&format!("CUDA_VISIBLE_DEVICES={}", list(&picks)));
        let picked: Vec<_> = picks.iter().map(|pick| own[*pick]).collect();
        prop_assert_eq!(scenario.computes_on(&scenario.plan().unwrap()), picked);
    }

    #[test]
    fn the_planner_reads_no_fact_that_the_request_was_not_said_to_need(
        gpus in AnyGpuRequest::strategy(),
        others in "(rdma=(none|auto|all|nearest|mlx5_1) )?(net=(none|nearest|net0) )?(mps=on)?",
        variable in "(MELLANOX_VISIBLE_DEVICES=(all|0)|NVIDIA_MOFED=enabled)?",
        default in select(vec!["none", "auto"]),
        has_rdma: bool,
    ) {
        let mut scenario = gpus.add_to(Scenario::new()).ask(&others).env(&variable);
        scenario = scenario.configure(&format!("[defaults]\nrdma = '{default}'"));
        scenario.rdma_devices.retain(|_| has_rdma);
        // `auto` turns an error into a decision, so the plan is searched too.
        let outcome = format!("{:#?}", scenario.plan());
        prop_assert!(!outcome.contains("did not probe"), "{}", outcome);
    }
}
