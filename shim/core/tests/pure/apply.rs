//! One plan, as each way of starting a container receives it.

use anyhow::Result;
use gpushim_cdi::HookStage;
use gpushim_cdi::bundle::{Document, View};
use gpushim_core::apply;
use gpushim_core::container::Container;
use gpushim_core::lower::{Adjustments, Target, lower};
use gpushim_core::plan::catalog::Catalog;
use gpushim_core::wire::state::StateLocation;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn for_bundle(scenario: &Scenario) -> Result<Adjustments> {
    let target = Target::Bundle {
        container: &scenario.container(),
        config: "/bundle/config.json".as_ref(),
        program: "/usr/bin/gpushim".as_ref(),
        state: &StateLocation::new("/run/gpushim".into(), None),
    };
    lower(&scenario.plan()?, target)
}

fn edited_bundle(scenario: &Scenario) -> Result<Value> {
    let mut document = Document::parse(&scenario.bundle.to_string())?;
    apply::bundle::apply(&for_bundle(scenario)?, &scenario.container(), &mut document)?;
    Ok(serde_json::from_str(&serde_json::to_string(&document)?)?)
}

fn exec_process(scenario: &Scenario, process: Value) -> Result<Value> {
    let settings = apply::process::settings(&for_bundle(scenario)?, &scenario.container())?;
    let mut document = Document::parse(&process.to_string())?;
    apply::process::apply(&settings, &mut document)?;
    Ok(serde_json::from_str(&serde_json::to_string(&document)?)?)
}

#[test]
fn a_bundle_gets_its_hooks_and_loses_the_toolkits() -> Result<()> {
    let offer = "[[network]]\ninterface = 'net0'\nsubnet = '10.200.0.0/16'";
    let mut scenario = Scenario::new().ask("gpus=0,1 net=net0").configure(offer);
    let prestart =
        json!([{ "path": "/usr/bin/nvidia-container-runtime-hook" }, { "path": "/network" }]);
    scenario.bundle["hooks"] = json!({ "prestart": prestart });
    let stages: Vec<_> =
        for_bundle(&scenario)?.edits.hooks.iter().map(|hook| hook.hook_name).collect();
    assert_eq!(stages, [HookStage::CreateContainer, HookStage::CreateRuntime, HookStage::Poststop]);

    let edited = edited_bundle(&scenario)?;
    assert_eq!(edited["hooks"]["prestart"], json!([{ "path": "/network" }]));
    assert_eq!(edited["io.gpushim.driver"]["dir"], "/usr/lib/gpushim");
    assert_eq!(edited["mounts"][1]["options"], json!(["size=50%"]));
    Ok(())
}

#[test]
fn a_plan_that_changes_nothing_brings_no_hook() -> Result<()> {
    let scenario = Scenario::new().ask("gpus=none");
    assert_eq!(edited_bundle(&scenario)?, scenario.bundle);
    Ok(())
}

#[test]
fn an_exec_counts_its_own_value_within_the_own_gpus() -> Result<()> {
    let scenario = Scenario::new().ask("gpus=3,5 peers=all");
    let env = |entries: &[&str]| {
        anyhow::Ok(exec_process(&scenario, json!({ "env": entries }))?["env"].take())
    };
    assert_eq!(
        env(&["CUDA_VISIBLE_DEVICES=1", "CUDA_DEVICE_ORDER=FASTEST_FIRST", "PATH=/mine"])?,
        json!(["CUDA_VISIBLE_DEVICES=5", "CUDA_DEVICE_ORDER=PCI_BUS_ID", "PATH=/mine"])
    );
    assert!(env(&["CUDA_VISIBLE_DEVICES=2"]).is_err());
    Ok(())
}

#[test]
fn a_generated_spec_has_paths_without_numbers_and_a_hook_for_any_root() -> Result<()> {
    let catalog = Catalog::of_gpus(&nvidia_gpus(&[1, 0]))?;
    let spec = apply::spec::render(&catalog, "nvidia.com/gpu", "/usr/bin/gpushim".as_ref())?;
    let spec = serde_json::to_value(spec)?;
    assert_eq!(
        spec["devices"][0],
        json!({ "name": "0", "containerEdits": { "deviceNodes": [{ "path": "/dev/nvidia1" }] } })
    );
    assert_eq!(spec["devices"].as_array().map(Vec::len), Some(5));
    let argument = spec["containerEdits"]["hooks"][0]["args"][2].as_str().unwrap_or_default();
    assert!(argument.starts_with(r#"{"driver":{"root":null,"#), "{argument}");
    Ok(())
}

proptest! {
    #[test]
    fn a_bundle_an_exec_and_enroot_get_the_same_devices_and_variables(
        own in some_gpus(),
        others in "(peers=(nvlink|all) )?(rdma=(nearest|all))?",
    ) {
        let mut scenario = Scenario::new().ask(&format!("gpus={} {others}", list(&own)));
        // enroot cannot resize /dev/shm, and its containers never have the engines' small one.
        scenario.bundle["mounts"][1]["options"] = json!([]);
        let plan = scenario.plan().unwrap();
        let edited = edited_bundle(&scenario).unwrap();
        let container = Container::new(View::parse(edited.to_string().as_bytes()).unwrap(), "/".as_ref());
        prop_assert!(plan.edits.device_nodes.iter().all(|node| container.was_given_at_its_path(node)));

        let process = exec_process(&scenario, scenario.bundle["process"].clone()).unwrap();
        prop_assert_eq!(&process, &edited["process"]);

        let adjustments = lower(&plan, Target::Enroot).unwrap();
        let enroot = apply::enroot::render(adjustments, &scenario.container(), b"", |_| false).unwrap();
        let fstab = String::from_utf8(enroot.fstab.0).unwrap();
        let mounted: Vec<_> = fstab.lines().filter_map(|line| line.split(' ').nth(1)).collect();
        let listed: Vec<_> = container.bundle.linux.devices.iter().filter_map(|d| d.path.to_str()).collect();
        prop_assert_eq!(mounted, listed);
        let environ = String::from_utf8(enroot.environ).unwrap();
        prop_assert_eq!(environ.lines().collect::<Vec<_>>(), container.bundle.process.env.0);
        prop_assert_eq!(enroot.memlock, edited["process"]["rlimits"][0]["hard"].as_u64());
    }
}
