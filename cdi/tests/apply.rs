use anyhow::Result;
use gpushim_cdi::ContainerEdits;
use gpushim_cdi::bundle::Document;
use serde_json::{Value, json};

fn applied(bundle: Value, edits: Value) -> Result<Value> {
    let edits: ContainerEdits = serde_json::from_value(edits)?;
    let text = bundle.to_string();
    let mut document = Document::parse(&text)?;
    edits.apply(&mut document)?;
    Ok(serde_json::from_str(&serde_json::to_string(&document)?)?)
}

#[test]
fn a_variable_replaces_the_last_of_its_name() -> Result<()> {
    let bundle = json!({ "process": { "env": ["A=1", "B=1", "A=2"] } });
    let edited = applied(bundle, json!({ "env": ["C=1", "A=3", "C=2"] }))?;
    assert_eq!(edited["process"]["env"], json!(["A=1", "B=1", "A=3", "C=2"]));
    Ok(())
}

#[test]
fn a_device_node_gets_the_users_ids_and_a_rule() -> Result<()> {
    let bundle = json!({
        "process": { "user": { "uid": 1000, "gid": 0 } },
        "linux": { "devices": [{ "path": "/dev/a", "type": "c", "major": 9, "minor": 9 }], "resources": null },
    });
    let edited = applied(
        bundle,
        json!({ "deviceNodes": [
        { "path": "/dev/a", "hostPath": "/dev/null", "type": "c", "major": 1, "minor": 3, "fileMode": 0o666, "permissions": "rw" },
        { "path": "/dev/no-such-node", "type": "b", "major": 8, "gid": 6, "permissions": "none" },
        { "path": "/dev/no-such-pipe", "type": "p" },
    ] }),
    )?;
    let devices = json!([
        { "path": "/dev/a", "type": "c", "major": 1, "minor": 3, "fileMode": 0o666, "uid": 1000 },
        { "path": "/dev/no-such-node", "type": "b", "major": 8, "minor": 0, "uid": 1000, "gid": 6 },
        { "path": "/dev/no-such-pipe", "type": "p", "major": 0, "minor": 0, "uid": 1000 },
    ]);
    let rules = json!([
        { "allow": true, "type": "c", "major": 1, "minor": 3, "access": "rw" },
        { "allow": true, "type": "b", "major": 8, "minor": 0, "access": "" },
    ]);
    assert_eq!(edited["linux"], json!({ "devices": devices, "resources": { "devices": rules } }));
    Ok(())
}

#[test]
fn mounts_replace_their_namesakes_and_sort_stably_by_depth() -> Result<()> {
    let bundle = json!({ "mounts": [
        { "destination": "/a/b/c", "future": true }, { "destination": "/z/" }, { "destination": "/old" },
        { "destination": "/x/../y" },
    ] });
    let mount = |path: &str| json!({ "hostPath": "/host", "containerPath": path });
    let edited = applied(bundle, json!({ "mounts": [mount("/a/b"), mount("/old"), mount("/a")] }))?;
    let added = |path: &str| json!({ "source": "/host", "destination": path });
    let expected = json!([
        { "destination": "/z/" }, { "destination": "/x/../y" }, added("/old"), added("/a"), added("/a/b"),
        { "destination": "/a/b/c", "future": true },
    ]);
    assert_eq!(edited["mounts"], expected);
    Ok(())
}

#[test]
fn binds_are_id_mapped_in_a_user_namespace() -> Result<()> {
    for (options, expected) in [
        (json!(["bind"]), json!(["bind", "idmap"])),
        (json!(["rbind", "ro"]), json!(["rbind", "ro", "ridmap"])),
        (json!(["rbind", "idmap"]), json!(["rbind", "idmap"])),
        (json!(["size=1m"]), json!(["size=1m"])),
    ] {
        let bundle = json!({ "linux": { "namespaces": [{ "type": "user" }] } });
        let edits =
            json!({ "mounts": [{ "hostPath": "/a", "containerPath": "/a", "options": options }] });
        assert_eq!(applied(bundle, edits)?["mounts"][0]["options"], expected);
    }
    Ok(())
}

#[test]
fn hooks_are_appended_and_never_inherit_an_environment() -> Result<()> {
    let edited = applied(
        json!({ "hooks": { "prestart": [{ "path": "/first" }] } }),
        json!({ "hooks": [
        { "hookName": "prestart", "path": "/second", "args": ["second"], "env": ["A=1"], "timeout": 5 },
        { "hookName": "startContainer", "path": "/bare" },
    ] }),
    )?;
    let second = json!({ "path": "/second", "args": ["second"], "env": ["A=1"], "timeout": 5 });
    assert_eq!(edited["hooks"]["prestart"], json!([{ "path": "/first" }, second]));
    assert!(edited["hooks"]["startContainer"][0]["env"][0].as_str().unwrap().starts_with("PATH="));
    Ok(())
}

#[test]
fn groups_interfaces_and_rdt_are_set() -> Result<()> {
    let bundle = json!({
        "process": { "user": { "additionalGids": [5] } },
        "linux": { "intelRdt": { "memBwSchema": "old" }, "netDevices": { "kept": {} } },
    });
    let edited = applied(
        bundle,
        json!({
            "additionalGids": [0, 5, 44, 44],
            "intelRdt": { "closID": "fast", "enableMonitoring": true },
            "netDevices": [{ "hostInterfaceName": "ens1", "name": "net1" }],
        }),
    )?;
    assert_eq!(edited["process"]["user"]["additionalGids"], json!([5, 44]));
    assert_eq!(edited["linux"]["intelRdt"], json!({ "closID": "fast", "enableMonitoring": true }));
    assert_eq!(edited["linux"]["netDevices"], json!({ "kept": {}, "ens1": { "name": "net1" } }));
    Ok(())
}
