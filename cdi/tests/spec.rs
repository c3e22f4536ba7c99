use gpushim_cdi::Spec;
use proptest::prelude::*;
use serde_json::{Value, json};

fn with_edits(version: &str, edits: Value) -> Value {
    json!({ "cdiVersion": version, "kind": "example.com/card", "devices": [{ "name": "a", "containerEdits": edits }] })
}

fn refusal(text: impl ToString) -> String {
    Spec::parse(text.to_string().as_bytes())
        .err()
        .map(|error| format!("{error:#}"))
        .unwrap_or_default()
}

const YAML: &str = "\
cdiVersion: 0.5.0
kind: example.com/card
devices:
  - name: 0
    containerEdits:
      env: [A=1]
      mounts:
      deviceNodes:
        - {path: /dev/card0, fileMode: 0666}
      hooks:
        - {hookName: poststop, path: /bin/sleep, args: [sleep, 5]}
";

#[test]
fn yaml_and_json_read_alike() {
    let mut same = with_edits(
        "0.5.0",
        json!({
            "env": ["A=1"],
            "deviceNodes": [{ "path": "/dev/card0", "fileMode": 0o666 }],
            "hooks": [{ "hookName": "poststop", "path": "/bin/sleep", "args": ["sleep", "5"] }],
        }),
    );
    same["devices"][0]["name"] = "0".into();
    let expected = Spec::parse(same.to_string().as_bytes()).unwrap();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for text in [
        YAML.to_owned(),
        windows(YAML),
        windows(&format!("{same:#}")),
        format!("---\n# a comment\n{YAML}"),
        YAML.replace("deviceNodes", "devicenodes").replace("cdiVersion", "CDIVersion"),
    ] {
        assert_eq!(Spec::parse(text.as_bytes()).unwrap(), expected, "{text}");
    }
}

#[test]
fn each_feature_needs_its_version() {
    for (needed, below, edits) in [
        (
            "0.4.0",
            "0.3.0",
            json!({ "mounts": [{ "hostPath": "/a", "containerPath": "/a", "type": "bind" }] }),
        ),
        ("0.5.0", "0.4.0", json!({ "deviceNodes": [{ "path": "/dev/a", "hostPath": "/dev/b" }] })),
        ("0.7.0", "0.6.0", json!({ "additionalGids": [5] })),
        ("0.7.0", "0.6.0", json!({ "intelRdt": { "closID": "a", "enableCMT": true } })),
        ("1.1.0", "1.0.0", json!({ "intelRdt": { "schemata": ["L3:0=f"] } })),
        ("1.1.0", "1.0.0", json!({ "netDevices": [{ "hostInterfaceName": "a", "name": "b" }] })),
    ] {
        assert_eq!(refusal(with_edits(needed, edits.clone())), "");
        assert!(refusal(with_edits(below, edits)).contains(&format!("needs cdiVersion {needed}")));
    }
    for (needed, from, to) in [
        ("0.5.0", "\"name\":\"a\"", "\"name\":\"0\""),
        ("0.6.0", "/card", "/card.x"),
        ("0.6.0", "\"kind\"", "\"annotations\":{\"a\":\"b\"},\"kind\""),
    ] {
        let text = with_edits("v0.3.0", json!({ "env": ["A=1"] })).to_string().replace(from, to);
        assert!(refusal(&text).contains(&format!("needs cdiVersion {needed}")), "{text}");
    }
}

#[test]
fn an_invalid_edit_is_named() {
    for (edits, expected) in [
        (json!({}), "has no containerEdits"),
        (json!({ "env": ["=1"] }), "NAME=VALUE"),
        (json!({ "envs": ["A=1"] }), "devices[0].containerEdits.envs: unknown field"),
        (json!({ "deviceNodes": [{ "path": "" }] }), "has no path"),
        (json!({ "deviceNodes": [{ "path": "/a", "type": "x" }] }), "unknown variant `x`"),
        (json!({ "deviceNodes": [{ "path": "/a", "permissions": "rx" }] }), "letters of \"rwm\""),
        (json!({ "deviceNodes": [{ "path": "/a", "major": "1" }] }), "major: invalid type"),
        (json!({ "mounts": [{ "hostPath": "/a" }] }), "no containerPath"),
        (json!({ "hooks": [{ "hookName": "later", "path": "/a" }] }), "unknown variant `later`"),
        (json!({ "hooks": [{ "hookName": "prestart", "path": "" }] }), "missing field `path`"),
        (json!({ "intelRdt": { "closID": "../a" } }), "must be a file name"),
        (json!({ "intelRdt": { "enableMBM": true } }), "use enableMonitoring"),
        (
            json!({ "netDevices": [{ "hostInterfaceName": "a", "name": "c" }, { "hostInterfaceName": "b", "name": "c" }] }),
            "two interfaces",
        ),
    ] {
        let message = refusal(with_edits("1.1.0", edits));
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

#[test]
fn an_invalid_spec_is_named() {
    for (from, to, expected) in [
        ("0.5.0", "0.9.0", "is not one of 0.3.0"),
        ("example.com/card", "card", "vendor.com/class"),
        ("example.com", "1example.com", "must start with a letter"),
        ("name: 0", "name: a-", "letters and digits"),
        ("devices:\n", "devices:\n  - {name: 0, containerEdits: {env: [A=1]}}\n", "listed twice"),
        ("env: [A=1]", "env: [A=1", "line "),
        (YAML, "", "is not a CDI spec"),
    ] {
        let message = refusal(YAML.replace(from, to));
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

proptest! {
    #[test]
    fn a_damaged_spec_is_refused_or_survives_a_round_trip(at in 0..YAML.len(), junk in "[ -~\n]{0,4}") {
        let text = format!("{}{junk}{}", &YAML[..at], &YAML[at + 1..]);
        if let Ok(spec) = Spec::parse(text.as_bytes()) {
            prop_assert_eq!(Spec::parse(&serde_json::to_vec(&spec).unwrap()).unwrap(), spec);
        }
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "only the test reads files")]
fn the_packaged_examples_are_valid() {
    let examples =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/cdi")).unwrap();
    let refusals =
        examples.map(|file| refusal(std::fs::read_to_string(file.unwrap().path()).unwrap()));
    assert_eq!(refusals.max().as_deref(), Some(""));
}

#[test]
fn a_spec_that_would_expand_or_nest_without_end_is_refused() {
    let level = |n: u32| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(","));
    let laughs = format!("a0: &a0 x\n{}", (1..12).map(level).collect::<String>());
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), vec!["*a"; 20_000].join(","));
    for text in [laughs, long, "[".repeat(100_000), "{\"a\":".repeat(100_000)] {
        let message = format!("{:#}", Spec::parse(text.as_bytes()).unwrap_err());
        assert!(["limit", "budget"].iter().any(|word| message.contains(word)), "{message:.200}");
    }
}
