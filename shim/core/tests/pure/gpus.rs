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

#[test]
fn an_images_all_gives_way_to_a_gpu_from_the_engine_but_dockers_flag_does_not() {
    let scenario = Scenario::new().env("NVIDIA_VISIBLE_DEVICES=all");
    let node = scenario.inventory.gpus[3].node.clone();
    let mut scenario = scenario.with_device(&node);
    let plan = scenario.plan().unwrap();
    assert!(plan.driver.is_some() && plan.gpus == [uuid(3)]);
    let hook = serde_json::json!({ "path": "/usr/bin/nvidia-container-runtime-hook" });
    scenario.bundle["hooks"]["prestart"] = vec![hook].into();
    assert_eq!(scenario.plan().unwrap().gpus.len(), GPU_COUNT);
}

#[test]
fn an_images_all_gives_way_in_each_spelling_to_a_device_or_to_a_mount_of_one() {
    let mount = |scenario: Scenario, gpu: usize| {
        let path = scenario.inventory.gpus[gpu].node.path.clone();
        let mount =
            serde_json::json!({ "source": path, "destination": path, "options": ["rbind"] });
        scenario.push("/mounts", mount)
    };
    for all in ["all", "nvidia.com/gpu=all", "nvidia.com/gpu=all,nvidia.com/gds=all"] {
        let image = || Scenario::new().env(&format!("NVIDIA_VISIBLE_DEVICES={all}"));
        let rootless = || {
            let mut scenario = image();
            scenario.bundle["linux"]["resources"]["devices"] = serde_json::json!([]);
            scenario
        };
        let node = image().inventory.gpus[3].node.clone();
        for scenario in [image().with_device(&node), mount(rootless(), 3)] {
            let plan = scenario.plan().unwrap();
            assert_eq!(scenario.computes_on(&plan), [3], "{}", scenario.bundle);
        }
        // The cgroup denies this mount's device.
        assert_eq!(mount(image(), 3).plan().unwrap().gpus.len(), GPU_COUNT);
        let privileged = (0..GPU_COUNT).fold(rootless(), mount);
        let in_job = privileged.caller_env("PBS_JOBID=1 CUDA_VISIBLE_DEVICES=5");
        assert_eq!(in_job.computes_on(&in_job.plan().unwrap()), [5]);
    }
}

#[test]
fn an_images_visibility_variable_takes_no_gpu_away_in_silence() {
    let ways: [fn() -> Scenario; 4] = [
        || Scenario::new().ask("gpus=0,1"),
        || Scenario::new().ask("gpus=0,1 peers=all"),
        || Scenario::new().env("NVIDIA_VISIBLE_DEVICES=0,1"),
        || Scenario::new().caller_env("PBS_JOBID=1 CUDA_VISIBLE_DEVICES=4,5"),
    ];
    for asking in ways {
        let with = |value| asking().env(&format!("CUDA_VISIBLE_DEVICES={value}"));
        with("2,3").assert_refused("CUDA_VISIBLE_DEVICES=2,3 names none");
        for (value, warning) in
            [("", "hides every GPU"), ("0", "1 of its 2"), ("1,7", "1 of its 2")]
        {
            assert!(warnings(&with(value).plan().unwrap()).contains(warning), "{value}");
        }
        for value in ["1,0", "0,1,2,3", "all"] {
            let plan = with(value).plan().unwrap();
            assert_eq!((with(value).computes_on(&plan).len(), &*warnings(&plan)), (2, ""));
        }
    }
    let deliberate = Scenario::new().env("NVIDIA_VISIBLE_DEVICES=all CUDA_VISIBLE_DEVICES=0");
    let plan = deliberate.plan().unwrap();
    assert_eq!((deliberate.computes_on(&plan), &*warnings(&plan)), (vec![0], ""));
}

#[test]
fn a_uuid_in_the_visibility_variable_stays_a_uuid() {
    let scenario = Scenario::new().ask("gpus=2 peers=all").env("CUDA_VISIBLE_DEVICES=GPU-a2");
    assert_eq!(env_of(&scenario.plan().unwrap(), "CUDA_VISIBLE_DEVICES"), Some(&*uuid(2)));
}

#[test]
fn an_images_rdma_variables_count_only_beside_a_gpu() {
    for variable in ["NVIDIA_MOFED=enabled", "MELLANOX_VISIBLE_DEVICES=all"] {
        let image = || Scenario::new().env("NVIDIA_VISIBLE_DEVICES=all").env(variable);
        assert_eq!(image().plan().unwrap().rdma.len(), 4);
        for scenario in [
            Scenario::new().env(variable),
            image().ask("gpus=none"),
            image().caller_env("LSB_JOBID=1"),
        ] {
            assert!(scenario.plan().unwrap().changes_nothing(), "{}", scenario.bundle);
        }
        assert!(image().ask("rdma=none").plan().unwrap().rdma.is_empty());
    }
}

#[test]
fn only_a_requirement_that_the_driver_certainly_misses_is_reported() {
    for (requirement, is_unmet) in [
        ("cuda>=12.9", false),
        ("cuda>=13.0", true),
        ("cuda>=14.1", true),
        ("cuda>=13.0 brand=tesla,driver>=570,driver<571", false),
        ("cuda>=13.0 brand=tesla,driver>=535,driver<536", true),
        ("driver>=570.2", true),
        ("driver=570", false),
        ("arch>=9.0", false),
        ("csv-mounts=all", false),
        ("", false),
    ] {
        let variable = format!("NVIDIA_REQUIRE_CUDA={requirement}");
        let scenario = Scenario::new().ask("gpus=0").push("/process/env", variable.into());
        let warned = warnings(&scenario.plan().unwrap()).contains("570.1 does not meet");
        assert_eq!(warned, is_unmet, "{requirement}");
        assert_eq!(warnings(&scenario.env("NVIDIA_DISABLE_REQUIRE=1").plan().unwrap()), "");
    }
}

proptest! {
    #[test]
    fn no_requirement_stops_a_container(requirement in "((cuda|driver|é)?[<>=!]{0,3}[0-9.é]{0,12}[ ,]?){0,4}") {
        let variable = format!("NVIDIA_REQUIRE_X={requirement}");
        let scenario = Scenario::new().ask("gpus=0").push("/process/env", variable.into());
        prop_assert_eq!(scenario.plan().unwrap().gpus, [uuid(0)]);
    }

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
