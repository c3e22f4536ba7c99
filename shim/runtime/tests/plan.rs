//! The planner, on generated nodes.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use gpushim::allocation::Allocation;
use gpushim::container::Container;
use gpushim::node::Inventory;
use gpushim::node::gpu::{Driver, Gpu, GpuFacts};
use gpushim::node::pci::Place;
use gpushim::node::rdma::{LinkLayer, Port, RdmaDevice};
use gpushim::plan::pairing::pair;
use gpushim::plan::{Inputs, Plan, plan};
use gpushim::request::Request;
use gpushim::specs::SpecDevices;
use gpushim_cdi::bundle::Env;
use gpushim_cdi::{DeviceNode, NodeType};
use gpushim_config::{Config, PciAddress, words};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

fn address(bus: usize) -> PciAddress {
    PciAddress::parse(&format!("{bus:02x}:00.0")).expect("an address")
}

/// GPU `n` has the UUID `GPU-an` and is linked to GPU `n ^ 1`.
fn node(minors: &[u32]) -> Inventory {
    let gpu = |(index, minor): (usize, &u32)| Gpu {
        facts: GpuFacts {
            uuid: format!("GPU-a{index}"),
            pci: address(index),
            model: String::new(),
            minor: *minor,
            card: address(index),
            order: index as u32,
            links: vec![address(index ^ 1)],
            links_to_switch: 0,
            domain: None,
            drm: Vec::new(),
            mig: None,
        },
        caps: Vec::new(),
        display: Vec::new(),
        node: DeviceNode {
            path: format!("/dev/nvidia{minor}").into(),
            node_type: Some(NodeType::Char),
            major: 195,
            minor: (*minor).into(),
            ..DeviceNode::default()
        },
    };
    Inventory {
        gpus: minors.iter().enumerate().map(gpu).collect(),
        driver: Some(Driver::default()),
        ..Inventory::default()
    }
}

fn planned(inventory: &Inventory, caller_env: &[String], env: &[String]) -> Result<Plan> {
    let mut container = Container::default();
    container.caller_env = Env(caller_env.into());
    container.bundle.process.env = Env(env.into());
    let (config, specs) = (&Config::default(), &SpecDevices::default());
    let request = &Request::read(&container, config)?.context("no request")?;
    plan(
        &Inputs { container: &container, pod: None, config, request, specs, inventory },
        &Allocation::of(&container, None, inventory)?,
    )
}

/// The GPUs whose nodes the plan gives, and those that CUDA would then compute on.
fn outcome(plan: &Plan, inventory: &Inventory) -> Result<(Vec<usize>, Vec<usize>)> {
    let open: Vec<usize> = (0..inventory.gpus.len())
        .filter(|gpu| plan.edits.device_nodes.contains(&inventory.gpus[*gpu].node))
        .collect();
    let used = match Env(plan.edits.env.clone()).get("CUDA_VISIBLE_DEVICES") {
        Some(list) => words::split(list)?
            .iter()
            .map(|ordinal| Ok(open[ordinal.parse::<usize>()?]))
            .collect::<Result<_>>()?,
        None => open.clone(),
    };
    Ok((open, used))
}

fn minors() -> impl Strategy<Value = Vec<u32>> {
    Just((0..8).collect::<Vec<u32>>()).prop_shuffle()
}

fn some_gpus() -> impl Strategy<Value = Vec<usize>> {
    subsequence((0..8).collect::<Vec<_>>(), 1..=8)
}

fn rdma_device(name: usize, switch: u8, link_layer: LinkLayer) -> RdmaDevice {
    let ports = vec![Port { number: 1, active: true, link_layer, rate: 100, interface: None }];
    RdmaDevice {
        name: name.to_string(),
        place: on_switch(0x80 + name, switch),
        open: true,
        mellanox: true,
        is_virtual: false,
        ports,
        node: None,
    }
}

fn on_switch(bus: usize, switch: u8) -> Place {
    let bridges = vec![format!("pci{switch}"), "port".into(), "switch".into()];
    Place { address: Some(address(bus)), bridges, numa_node: Some((switch / 2).into()) }
}

#[test]
fn the_fabric_beside_the_gpus_wins_whatever_its_link_layer() {
    let (storage, compute) =
        (rdma_device(0, 1, LinkLayer::InfiniBand), rdma_device(1, 0, LinkLayer::Ethernet));
    assert_eq!(pair(&[on_switch(0, 0)], &[&storage, &compute])[&address(0)].0.name, "1");
    assert_eq!(pair(&[on_switch(0, 3)], &[&storage, &compute])[&address(0)].0.name, "0");
}

#[test]
fn a_virtual_function_loses_to_its_card_and_not_to_a_distant_one() {
    let device = |name, switch, is_virtual| RdmaDevice {
        is_virtual,
        ..rdma_device(name, switch, LinkLayer::Ethernet)
    };
    let (function, card, distant) = (device(0, 0, true), device(1, 0, false), device(2, 3, false));
    let chosen =
        |devices: &[&RdmaDevice]| pair(&[on_switch(0, 0)], devices)[&address(0)].0.name.clone();
    assert_eq!(chosen(&[&function, &card, &distant]), "1");
    assert_eq!(chosen(&[&function, &distant]), "0");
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
        let asked = [format!("GPUSHIM_GPUS={}", words::join(own.iter().rev().map(name), ",")), format!("GPUSHIM_PEERS={peers}")];
        let inventory = node(&minors);
        let (open, used) = outcome(&planned(&inventory, &asked, &[]).unwrap(), &inventory).unwrap();
        let opens = |gpu: &usize| peers == "all" || own.contains(gpu) || peers == "nvlink" && own.contains(&(gpu ^ 1));
        prop_assert_eq!(open, (0..8).filter(opens).collect::<Vec<_>>());
        prop_assert_eq!(used, own);
    }

    #[test]
    fn a_value_that_was_set_names_the_same_gpus_beside_peers(
        minors in minors(),
        (own, picks) in some_gpus().prop_flat_map(|own| (Just(own.clone()), subsequence((0..own.len()).collect::<Vec<_>>(), 1..=own.len()).prop_shuffle())),
    ) {
        let asked = [format!("GPUSHIM_GPUS={}", words::join(&own, ",")), "GPUSHIM_PEERS=all".into()];
        let set = [format!("CUDA_VISIBLE_DEVICES={}", words::join(&picks, ","))];
        let inventory = node(&minors);
        let plan = planned(&inventory, &asked, &set).unwrap();
        if own.len() < 8 {
            prop_assert_eq!(outcome(&plan, &inventory).unwrap().1, picks.iter().map(|pick| own[*pick]).collect::<Vec<_>>());
        } else {
            prop_assert!(plan.edits.env.is_empty());
        }
    }

    #[test]
    fn nothing_beyond_a_jobs_allocation_becomes_an_own_gpu(
        minors in minors(),
        held in some_gpus(),
        index in 0..9usize,
        by_vendor_variable: bool,
    ) {
        let mut caller = vec!["SLURM_JOB_ID=1".into(), format!("CUDA_VISIBLE_DEVICES={}", words::join(&held, ","))];
        let (env, expected) = if by_vendor_variable {
            (format!("NVIDIA_VISIBLE_DEVICES={index}"), held.contains(&index).then_some(index))
        } else {
            caller.push(format!("GPUSHIM_GPUS={index}"));
            ("NVIDIA_VISIBLE_DEVICES=all".into(), held.get(index).copied())
        };
        let inventory = node(&minors);
        let given = planned(&inventory, &caller, &[env]).ok().map(|plan| outcome(&plan, &inventory).unwrap().0);
        prop_assert_eq!(given, expected.map(|gpu| vec![gpu]));
    }

    #[test]
    fn each_gpu_gets_a_nearest_device_and_shares_only_where_it_must(
        gpus in prop::collection::vec(0..4u8, 1..9),
        nics in prop::collection::vec(0..4u8, 1..9),
    ) {
        let places: Vec<_> = gpus.iter().enumerate().map(|(bus, switch)| on_switch(bus, *switch)).collect();
        let devices: Vec<_> = nics.iter().enumerate().map(|(name, switch)| rdma_device(name, *switch, LinkLayer::InfiniBand)).collect();
        let pairs = pair(&places, &devices.iter().collect::<Vec<_>>());
        for (bus, place) in places.iter().enumerate() {
            let nearest = devices.iter().map(|device| place.closeness(&device.place)).max();
            prop_assert_eq!(Some(place.closeness(&pairs[&address(bus)].0.place)), nearest);
        }
        for switch in 0..4 {
            let local = (0..gpus.len()).filter(|bus| gpus[*bus] == switch);
            let used: BTreeSet<_> = local.clone().map(|bus| &pairs[&address(bus)].0.name).collect();
            prop_assert!(used.len() >= local.count().min(nics.iter().filter(|nic| **nic == switch).count()));
        }
    }
}
