//! Editing a bundle's `config.json`, and taking the edit back.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::ContainerEdits;
use gpushim_cdi::bundle::Document;
use gpushim_host::bundle::Bundle;
use gpushim_host::bundle_lock::BundleLock;
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

fn config_with(text: &str) -> Result<(TempDir, PathBuf)> {
    let dir = TempDir::new()?;
    let path = dir.path().join("config.json");
    fs::write(&path, text)?;
    Ok((dir, path))
}

fn open(path: &Path) -> Result<Bundle> {
    Bundle::open(&path.with_file_name(""))
}

fn edit(path: &Path, edits: &Value) -> Result<String> {
    let bundle = open(path)?;
    let mut document = bundle.document()?;
    serde_json::from_value::<ContainerEdits>(edits.clone())?.apply(&mut document)?;
    bundle.save(document, &mut BundleLock::default())?;
    Ok(fs::read_to_string(path)?)
}

#[test]
fn what_is_not_edited_is_not_even_reformatted() -> Result<()> {
    let exotic = r#"{ "big" : 18446744073709551616123, "exact": 1.10, "escape": "\u00e9" }"#;
    let (_dir, path) =
        config_with(&format!(r#"{{"future":{exotic},"process":{{"future":{exotic}}}}}"#))?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640))?;
    assert_eq!(edit(&path, &json!({ "env": ["A=1"] }))?.matches(exotic).count(), 2);
    assert_eq!(path.metadata()?.permissions().mode() & 0o777, 0o640);
    Ok(())
}

#[test]
fn an_escaped_key_is_found_and_a_repeated_one_is_left_once_if_edited() -> Result<()> {
    let (_dir, path) = config_with(r#"{"a\"b":1,"pr\u006fcess":{"env":["A=0"],"x":1,"x":2}}"#)?;
    let edited = edit(&path, &json!({ "env": ["A=1"] }))?;
    assert!(edited.starts_with(r#"{"a\"b":1,"process":{"env":["A=1"],"x":1,"x":2},"#), "{edited}");

    let mut document = Document::parse(r#"{"list":[1],"list":[ 2 , {"b" : 3} ]}"#)?;
    document.extend(&["list"], [4])?;
    assert_eq!(document.get::<Value>(&["list"])?, json!([2, { "b": 3 }, 4]));
    assert_eq!(serde_json::to_string(&document)?, r#"{"list":[2,{"b" : 3},4]}"#);
    Ok(())
}

#[test]
fn changes_made_by_hand_survive_and_the_old_edit_does_not() -> Result<()> {
    let original = json!({ "process": { "args": ["old"], "env": ["PATH=/bin", "KEPT=1"] } });
    let (_dir, path) = config_with(&original.to_string())?;
    let node = |path: &str| json!({ "path": path, "type": "c", "major": 195 });
    let first = edit(
        &path,
        &json!({ "env": ["PATH=/ours", "OURS=1"], "deviceNodes": [node("/dev/first")] }),
    )?;

    let mut by_hand: Value = serde_json::from_str(&first)?;
    by_hand["process"]["args"] = json!(["new"]);
    by_hand["process"]["env"].as_array_mut().unwrap().push("THEIRS=1".into());
    by_hand["linux"]["devices"].as_array_mut().unwrap().push(node("/dev/theirs"));
    fs::write(&path, format!("{by_hand:#}"))?;

    let second: Value = serde_json::from_str(&edit(&path, &json!({ "env": ["SECOND=1"] }))?)?;
    let env = ["KEPT=1", "THEIRS=1", "PATH=/bin", "SECOND=1"];
    assert_eq!(second["process"], json!({ "args": ["new"], "env": env }));
    assert_eq!(second["linux"], json!({ "devices": [node("/dev/theirs")] }));
    Ok(())
}

#[test]
fn an_edited_bundle_without_its_backup_is_refused() -> Result<()> {
    let (_dir, path) = config_with("{}")?;
    let (_elsewhere, copy) = config_with(&edit(&path, &json!({ "env": ["A=1"] }))?)?;
    assert!(format!("{:#}", open(&copy).err().unwrap()).contains("gpushim-history-1.json"));
    Ok(())
}

/// Few names, so that edits often collide with each other and with the bundle.
const PATH: &str = "(/[ab]){1,3}";
const ENV: &str = "[A-C]=[0-2]";

fn bundles() -> impl Strategy<Value = Value> {
    (vec(ENV, 0..4), vec(PATH, 0..4), vec(PATH, 0..3), any::<u64>()).prop_map(|(env, mounts, nodes, future)| {
        let mounts: Value = mounts.iter().map(|path| json!({ "destination": path, "future": future })).collect();
        let nodes: Value = nodes.iter().map(|path| json!({ "path": path, "future": future })).collect();
        json!({ "future": future, "process": { "env": env }, "mounts": mounts, "linux": { "devices": nodes, "future": [future] } })
    })
}

fn edits() -> impl Strategy<Value = Value> {
    (vec(ENV, 1..3), vec(PATH, 0..3), vec(PATH, 0..3), vec(PATH, 0..2)).prop_map(
        |(env, mounts, nodes, hooks)| {
            let mounts: Value = mounts
                .iter()
                .map(|path| json!({ "hostPath": "/h", "containerPath": path }))
                .collect();
            let nodes: Value =
                nodes.iter().map(|path| json!({ "path": path, "type": "c", "major": 1 })).collect();
            let hooks: Value =
                hooks.iter().map(|path| json!({ "hookName": "poststop", "path": path })).collect();
            json!({ "env": env, "mounts": mounts, "deviceNodes": nodes, "hooks": hooks })
        },
    )
}

proptest! {
    #[test]
    fn only_the_last_edit_shows_and_it_can_be_taken_back(bundle in bundles(), first in edits(), second in edits()) {
        let (_fresh_dir, fresh) = config_with(&bundle.to_string()).unwrap();
        let (dir, path) = config_with(&bundle.to_string()).unwrap();
        let once = edit(&path, &first).unwrap();
        prop_assert_eq!(&edit(&path, &first).unwrap(), &once);

        let twice = edit(&path, &second).unwrap().replace("history-2", "history-1");
        prop_assert_eq!(twice, edit(&fresh, &second).unwrap());

        open(&path).unwrap().restore(&mut BundleLock::default()).unwrap();
        prop_assert_eq!(fs::read_to_string(&path).unwrap(), bundle.to_string());
        prop_assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_entry_is_lost_only_to_one_at_its_own_path(bundle in bundles(), edits in edits()) {
        let (_dir, path) = config_with(&bundle.to_string()).unwrap();
        let edited: Value = serde_json::from_str(&edit(&path, &edits).unwrap()).unwrap();
        prop_assert_eq!(&edited["future"], &bundle["future"]);
        prop_assert_eq!(&edited["linux"]["future"], &bundle["linux"]["future"]);
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        for mount in list(&bundle["mounts"]) {
            let replaced = list(&edits["mounts"]).iter().any(|new| new["containerPath"] == mount["destination"]);
            prop_assert!(replaced || list(&edited["mounts"]).contains(&mount));
        }
    }
}
