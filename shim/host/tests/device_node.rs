//! Completing a CDI spec's device node from the host's.

use anyhow::Result;
use gpushim_cdi::DeviceNode;
use gpushim_host::system::device_node::complete;
use serde_json::{Value, json};

fn completed(node: Value) -> Result<Value> {
    let mut node: DeviceNode = serde_json::from_value(node)?;
    complete(&mut node)?;
    Ok(serde_json::to_value(node)?)
}

#[test]
fn the_hosts_numbers_replace_a_specs() -> Result<()> {
    let stale =
        json!({ "path": "/dev/a", "hostPath": "/dev/null", "type": "c", "major": 511, "minor": 7 });
    let node = completed(stale)?;
    assert_eq!(json!([node["major"], node["minor"], node["fileMode"]]), json!([1, 3, 0o666]));
    Ok(())
}

#[test]
fn a_spec_may_fully_describe_a_device_node_that_the_host_lacks() -> Result<()> {
    for node in [
        json!({ "path": "/dev/no-such-node", "type": "b", "major": 8 }),
        json!({ "path": "/dev/no-such-pipe", "type": "p" }),
    ] {
        assert_eq!(completed(node.clone())?, node);
    }
    Ok(())
}

#[test]
fn a_device_node_that_cannot_be_completed_is_an_error() {
    for (node, expected) in [
        (json!({ "path": "/dev/no-such-node" }), "/dev/no-such-node: no device node there"),
        (json!({ "path": "/" }), "not a device node"),
        (json!({ "path": "/dev/null", "type": "b" }), "another type"),
    ] {
        let error = completed(node).unwrap_err();
        assert!(format!("{error:#}").contains(expected), "{error:#}");
    }
}
