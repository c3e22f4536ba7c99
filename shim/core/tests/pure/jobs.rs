//! Containers inside a scheduler's job.

use gpushim_cdi::DeviceNode;
use gpushim_core::scheduler::SCHEDULERS;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

fn job_id_variables() -> Vec<&'static str> {
    SCHEDULERS.iter().map(|scheduler| scheduler.job_id_variable).collect()
}

fn slurm_job(variables: &str) -> Scenario {
    Scenario::new().caller_env("SLURM_JOB_ID=1").caller_env(variables)
}

#[test]
fn under_each_scheduler_a_container_gets_its_jobs_gpus_in_the_jobs_order() {
    for id in job_id_variables() {
        let variables = format!("{id}=1 CUDA_VISIBLE_DEVICES=5,2");
        let scenario = Scenario::new().caller_env(&variables).env(&variables);
        let plan = scenario.plan().unwrap();
        assert_eq!(
            (scenario.added_gpus(&plan), scenario.computes_on(&plan)),
            (vec![2, 5], vec![5, 2])
        );
    }
}

#[test]
fn an_annotation_counts_within_the_job_and_a_vendors_variable_within_the_host() {
    let job = || slurm_job("CUDA_VISIBLE_DEVICES=4,6");
    assert_eq!(job().ask("gpus=1").plan().unwrap().gpus, [uuid(6)]);
    assert_eq!(job().env("NVIDIA_VISIBLE_DEVICES=4").plan().unwrap().gpus, [uuid(4)]);
    job().ask("gpus=4").assert_refused("this job holds 2 GPUs (0,1)");
    job().env("NVIDIA_VISIBLE_DEVICES=1").assert_refused("this job holds 2 GPUs (4,6)");
}

#[test]
fn a_job_that_names_no_gpu_gets_neither_gpus_nor_peers() {
    for value in ["", "-1", "NoDevFiles"] {
        let scenario =
            slurm_job(&format!("CUDA_VISIBLE_DEVICES={value}")).ask("gpus=all peers=all");
        let plan = scenario.plan().unwrap();
        assert!(plan.changes_nothing() && warnings(&plan).contains("the allocation is empty"));
    }
}

#[test]
fn a_slurm_job_with_no_variable_has_gpus_only_if_the_cluster_does_not_schedule_them() {
    for (scheduler_allocates_gpus, expected) in [(true, 0), (false, GPU_COUNT)] {
        let scenario = Scenario { scheduler_allocates_gpus, ..slurm_job("").ask("gpus=all") };
        assert_eq!(scenario.plan().unwrap().gpus.len(), expected);
    }
}

#[test]
fn a_spec_cannot_open_every_gpu_with_a_wildcard_minor() {
    let mut scenario =
        slurm_job("CUDA_VISIBLE_DEVICES=0").annotate("cdi.k8s.io/a", "example.com/card=0");
    scenario.spec_nodes = vec![DeviceNode { minor: -1, ..char_device("/dev/card", 195, 0) }];
    scenario.assert_refused("is not a GPU that this caller may have");
}

#[test]
fn slurm_conf_is_read_as_people_write_it() {
    let parse = SCHEDULERS[0].config.as_ref().unwrap().parse;
    for (text, schedules_gpus) in [
        ("GresTypes=gpu", true),
        ("  grestypes\t= \"mps,GPU\" # why\r\n", true),
        ("# GresTypes=gpu\nGresTypes=gpus,nic", false),
        ("NodeName=a Gres=gpu:8", false),
    ] {
        assert_eq!(parse(text).schedules_gpus, schedules_gpus, "{text:?}");
    }
    assert_eq!(
        parse("Include a.conf\n#include b\ninclude\t/etc/c # d").includes,
        ["a.conf", "/etc/c"]
    );
}

#[test]
fn a_task_is_told_when_its_cgroup_hides_the_jobs_other_gpus() {
    let mut scenario = slurm_job("CUDA_VISIBLE_DEVICES=0 SLURM_STEP_GPUS=0,1").ask("peers=all");
    scenario.inventory.gpus.truncate(1);
    assert!(warnings(&scenario.plan().unwrap()).contains("--gres-flags=allow-task-sharing"));
}

#[test]
fn under_pyxis_the_container_has_every_gpu_and_leaves_the_variable_to_each_task() {
    let mut scenario =
        slurm_job("PYXIS_VERSION=1 SLURM_STEP_GPUS=2,3").env("CUDA_VISIBLE_DEVICES=3");
    scenario.caller.is_enroot = true;
    let plan = scenario.plan().unwrap();
    assert_eq!(scenario.added_gpus(&plan).len(), GPU_COUNT);
    assert_eq!(
        (env_of(&plan, "CUDA_VISIBLE_DEVICES"), &plan.unset),
        (None, &vec!["CUDA_VISIBLE_DEVICES"])
    );
}

proptest! {
    #[test]
    fn no_plan_exceeds_its_jobs_allocation(
        id in select(job_id_variables()),
        allocated in some_gpus(),
        request in AnyGpuRequest::strategy(),
        image_claims in some_gpus(),
    ) {
        let scenario = request
            .add_to(Scenario::new())
            .caller_env(&format!("{id}=1 CUDA_VISIBLE_DEVICES={}", list(&allocated)))
            .env(&format!("{id}=1 CUDA_VISIBLE_DEVICES={}", list(&image_claims)));
        let Ok(plan) = scenario.plan() else { return Ok(()) };
        prop_assert!(scenario.computes_on(&plan).iter().all(|gpu| allocated.contains(gpu)));
        if request.peers.is_none() {
            prop_assert!(scenario.added_gpus(&plan).iter().all(|gpu| allocated.contains(gpu)));
        }
    }

    #[test]
    fn every_index_within_the_allocation_is_given(allocated in some_gpus(), index in 0..=GPU_COUNT) {
        let scenario = slurm_job(&format!("CUDA_VISIBLE_DEVICES={}", list(&allocated)))
            .ask(&format!("gpus={index}"))
            .env("NVIDIA_VISIBLE_DEVICES=all");
        let given = scenario.plan().ok().map(|plan| scenario.added_gpus(&plan));
        prop_assert_eq!(given, allocated.get(index).map(|gpu| vec![*gpu]));
    }
}
