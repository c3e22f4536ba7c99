//! Containers inside a scheduler's job.

use gpushim_cdi::DeviceNode;
use gpushim_cdi::bundle::Env;
use gpushim_core::scheduler::{Ancestor, Lineage, SCHEDULERS, Scheduler};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::support::*;

/// For each scheduler, the variables of a job, up to the value of its ID.
fn job_id_variables() -> Vec<String> {
    let variables = |row: &Scheduler| format!("SGE_CELL=default {}", row.job_variables[0]);
    SCHEDULERS.iter().map(variables).collect()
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

#[test]
fn each_schedulers_own_way_of_naming_gpus_bounds_an_image_that_asks_for_all() {
    let every_gpu: Vec<usize> = (0..GPU_COUNT).collect();
    for (variables, expected) in [
        ("PBS_JOBID=1.srv CUDA_VISIBLE_DEVICES=GPU-a2,GPU-a3", &[2, 3][..]),
        ("PBS_JOBID=1.srv CUDA_VISIBLE_DEVICES=GPU-a2\\,GPU-a3", &[2, 3]),
        ("PBS_JOBID=1.srv CUDA_VISIBLE_DEVICES=", &[]),
        ("PBS_JOBID=1.srv PBS_GPUFILE=/aux/1gpu", &[]),
        ("PBS_JOBID=1.srv", &every_gpu),
        ("LSB_JOBID=1 CUDA_VISIBLE_DEVICES=0,1 CUDA_VISIBLE_DEVICES_ORIG=6,7", &[6, 7]),
        ("LSB_JOBID=1 CUDA_VISIBLE_DEVICES=7 CUDA_VISIBLE_DEVICES_ORIG=6,7", &[7]),
        ("SLURM_JOB_ID=1 SLURM_JOB_GPUS=2 SLURM_GPUS_ON_NODE=1", &[2]),
        ("SLURM_JOB_ID=1 SLURM_JOB_GPUS=2,3 SLURM_STEP_ID=0 SLURM_STEP_GPUS=3", &[3]),
        ("SLURM_JOB_ID=1 SLURM_JOB_GPUS=2,3 SLURM_STEP_ID=0", &[]),
        ("SLURM_JOB_ID=1 SLURM_STEP_GPUS=2,3 CUDA_VISIBLE_DEVICES=3", &[3]),
        ("JOB_ID=1 SGE_HGR_gpu=2 CUDA_VISIBLE_DEVICES=0", &[2]),
        ("JOB_ID=1 SGE_HGR_gpu=gpu2 CUDA_VISIBLE_DEVICES=2", &[2]),
        ("JOB_ID=1 SGE_HGR_port=1 SGE_HGR_a100=2", &[2]),
        ("JOB_ID=1 SGE_HGR_card=GPU-a3", &[3]),
        ("JOB_ID=1 SGE_HGR_h_vmem=4G", &every_gpu),
        ("LSB_JOBID=1 CUDA_VISIBLE_DEVICES_ORIG=6,7", &[6, 7]),
        ("LSB_JOBID=1", &[]),
        ("JOB_ID=1 SGE_ROOT=/sge SGE_HGR_gpu=5", &[5]),
        ("SGE_JOB_SPOOL_DIR=/spool/1.1 SGE_GPU=1,4", &[1, 4]),
        ("JOB_ID=1 CUDA_VISIBLE_DEVICES=1", &every_gpu),
        ("_CONDOR_SLOT=slot1_1 CUDA_VISIBLE_DEVICES=GPU-a4", &[4]),
        ("_CONDOR_JOB_AD=/ad _CONDOR_AssignedGPUs=CUDA1,CUDA6", &[1, 6]),
        ("_CONDOR_JOB_AD=/ad CUDA_VISIBLE_DEVICES=10000", &[]),
        ("_CONDOR_JOB_AD=/ad _CONDOR_AssignedGPUs=10000", &[]),
    ] {
        let scenario = Scenario::new().caller_env(variables).env("NVIDIA_VISIBLE_DEVICES=all");
        assert_eq!(scenario.computes_on(&scenario.plan().unwrap()), expected, "{variables}");
    }
}

#[test]
fn a_sites_own_gpu_names_count_only_where_a_device_cgroup_says_what_they_mean() {
    let job = |list: &str| Scenario::new().caller_env(&format!("JOB_ID=1 SGE_HGR_gpu={list}"));
    for label in ["gpu1", "a1", "1.000000"] {
        job(label).ask("gpus=all").assert_refused("neither an index nor a UUID");
    }
    let confined = |list| {
        let mut scenario = job(list);
        scenario.inventory.gpus.retain(|gpu| [uuid(4), uuid(6)].contains(&gpu.info.uuid));
        scenario
    };
    assert_eq!(confined("gpu4,gpu6").plan().unwrap().gpus, [uuid(4), uuid(6)]);
    assert_eq!(confined("6").plan().unwrap().gpus, [uuid(6)]);
    confined("1").assert_refused("1 is not one of the 2 GPUs");
}

#[test]
fn a_job_in_the_bundle_gives_gpus_only_inside_that_jobs_cgroup() {
    for (job, cgroup, is_inside) in [
        ("SLURM_JOB_ID=7", "/slurm/uid_1/job_7/step_0", true),
        ("SLURM_JOB_ID=7", "/system.slice/slurmstepd.scope/job_7/step_0/user/task_0", true),
        ("SLURM_JOB_ID=7", "/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0", false),
        ("SLURM_JOB_ID=x", "/slurm/uid_1/job_7/step_0", false),
        ("SLURM_JOB_ID=7", "/slurm/uid_1/job_70/step_0", false),
        ("SLURM_JOB_ID=7", "/system.slice/slurmd.service", false),
        ("SLURM_JOB_ID=7", "/pbs_jobs.service/jobid/7.srv", false),
        ("PBS_JOBID=7[2].srv", "/pbs_jobs.service/jobid/7[2].srv", true),
        ("PBS_JOBID=7.srv", "/pbspro.service/jobid/7.srv", true),
        ("PBS_JOBID=7.srv", "/system.slice/pbs.service", false),
        ("LSB_JOBID=7", "/lsf/cluster/job.7.123.1700000000", true),
        ("JOB_ID=7 SGE_ROOT=/sge", "/UGE/7.1", true),
        ("_CONDOR_SLOT=slot1", "/system.slice/htcondor/condor_var_lib_condor_execute_slot1", false),
        ("FLUX_JOB_ID=f1", "/system.slice/docker.service", false),
    ] {
        let lineage = Lineage { cgroups: vec!["/".into(), cgroup.into()], ancestors: Vec::new() };
        let scenario =
            Scenario { lineage, ..Scenario::new() }.env(job).env("CUDA_VISIBLE_DEVICES=3");
        let expected = if is_inside { vec![3] } else { Vec::new() };
        assert_eq!(scenario.added_gpus(&scenario.plan().unwrap()), expected, "{job} in {cgroup}");
    }
}

/// The caller has no environment, and runs below a shell that has `variables`, and below `daemon`.
fn below(daemon: &str, variables: &str) -> Scenario {
    let env = Some(Env(variables.split_whitespace().map(String::from).collect()));
    let name = daemon.split(':').next().unwrap_or(daemon).into();
    let ancestors = vec![
        Ancestor { name: "sh".into(), title: None, env },
        Ancestor { name, title: Some(daemon.into()), env: None },
    ];
    Scenario { lineage: Lineage { cgroups: Vec::new(), ancestors }, ..Scenario::new() }
}

#[track_caller]
fn assert_gets(scenario: Scenario, expected: &[usize]) {
    assert_eq!(scenario.added_gpus(&scenario.plan().expect("a plan")), expected);
}

#[test]
fn an_ancestors_job_limits_requests_and_gives_gpus_only_if_the_bundle_names_it() {
    let job = || below("slurmstepd", "SLURM_JOB_ID=8 CUDA_VISIBLE_DEVICES=2");
    assert_gets(job(), &[]);
    assert_gets(job().ask("gpus=0"), &[2]);
    assert_gets(job().env("SLURM_JOB_ID=8 CUDA_VISIBLE_DEVICES=0,1"), &[2]);
    let of_job_7 = || job().env("SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=0,1");
    assert_gets(of_job_7(), &[]);
    assert_gets(of_job_7().env("NVIDIA_VISIBLE_DEVICES=all"), &[2]);
    job().env("NVIDIA_VISIBLE_DEVICES=0,1,2,3").assert_refused("this job holds 1 GPU (2)");
}

#[test]
fn without_a_jobs_variables_only_slurms_daemon_confirms_a_bundle_and_no_request_is_guessed() {
    let bundle = |id| format!("SLURM_JOB_ID={id} CUDA_VISIBLE_DEVICES=3");
    assert_gets(below("slurmstepd: [8.0]", "").env(&bundle(8)), &[3]);
    assert_gets(below("slurmstepd: [8.0]", "").env(&bundle(7)), &[]);
    assert_gets(below("pbs_mom", "").env("PBS_JOBID=7 CUDA_VISIBLE_DEVICES=3"), &[]);
    for request in ["gpus=0", "gpus=all"] {
        below("pbs_mom", "").ask(request).assert_refused("keep PBS_JOBID and CUDA_VISIBLE_DEVICES");
    }
    let mut confined = below("pbs_mom", "").ask("gpus=0");
    confined.inventory.gpus.retain(|gpu| gpu.info.uuid == uuid(5));
    assert_eq!(confined.plan().unwrap().gpus, [uuid(5)]);
}

#[test]
fn a_daemons_job_limits_requests_and_gives_nothing_unasked() {
    let daemon = || slurm_job("CUDA_VISIBLE_DEVICES=2 TTRPC_ADDRESS=/run/containerd.sock.ttrpc");
    assert_gets(daemon(), &[]);
    assert_gets(daemon().ask("gpus=all"), &[2]);
    assert_gets(daemon().env("SLURM_JOB_ID=1"), &[2]);
}

#[test]
fn what_could_be_another_jobs_gpu_is_refused() {
    slurm_job("CUDA_VISIBLE_DEVICES=0 SLURM_STEP_GPUS=2")
        .ask("gpus=all")
        .assert_refused("is not within its SLURM_STEP_GPUS=2");
    Scenario::new()
        .caller_env("JOB_ID=1 SGE_HGR_card=2")
        .ask("gpus=all")
        .assert_refused("cannot tell whether the job's SGE_HGR_card=2 lists GPUs");
    let job = || slurm_job("CUDA_VISIBLE_DEVICES=0");
    let gpus = job().inventory.gpus;
    job().with_device(&gpus[2].node).assert_refused("is not one of its job's GPUs");
    let (path, minor) = (&gpus[2].node.path, gpus[2].node.minor);
    job()
        .push("/mounts", json!({ "destination": path, "source": path, "type": "bind" }))
        .push(
            "/linux/resources/devices",
            json!({ "allow": true, "type": "c", "major": 195, "minor": minor, "access": "rwm" }),
        )
        .assert_refused("is not one of its job's GPUs");
    assert_eq!(job().with_device(&gpus[0].node).plan().unwrap().gpus, [uuid(0)]);
}

#[test]
fn an_old_jobs_variables_in_the_image_do_not_hide_this_jobs_gpus() {
    let scenario =
        slurm_job("CUDA_VISIBLE_DEVICES=5").env("SLURM_JOB_ID=9 CUDA_VISIBLE_DEVICES=2,3");
    assert_eq!(scenario.computes_on(&scenario.plan().unwrap()), [5]);
}

proptest! {
    #[test]
    fn a_job_that_is_only_in_the_bundle_narrows_all_and_changes_no_other_request(
        id in select(job_id_variables()),
        listed in some_gpus(),
        request in AnyGpuRequest::strategy(),
    ) {
        let plain = request.add_to(Scenario::new());
        let Ok(plain_plan) = plain.plan() else { return Ok(()) };
        let job = format!("{id}=1 CUDA_VISIBLE_DEVICES={}", list(&listed));
        let scenario = request.add_to(Scenario::new()).env(&job);
        let mut got = scenario.computes_on(&scenario.plan().unwrap());
        got.sort();
        let asked = plain.computes_on(&plain_plan);
        if asked.len() < GPU_COUNT {
            prop_assert_eq!(got, asked);
        } else {
            prop_assert!(listed.iter().all(|gpu| got.contains(gpu)));
        }
    }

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
