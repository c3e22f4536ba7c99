//! Reading directories of CDI specs.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use gpushim_cdi::{QualifiedName, Spec};
use gpushim_host::probe::spec_files;
use tempfile::TempDir;

/// The directories `low` and `high`, holding `files`.
fn dirs(files: &[(&str, String)]) -> Result<(TempDir, Vec<PathBuf>)> {
    let root = TempDir::new()?;
    let dirs = ["low", "missing", "high"].map(|name| root.path().join(name));
    fs::create_dir(&dirs[0])?;
    fs::create_dir(&dirs[2])?;
    for (name, text) in files {
        fs::write(root.path().join(name), text)?;
    }
    Ok((root, dirs.into()))
}

fn spec(kind: &str, tag: &str, devices: &[&str]) -> String {
    let devices = devices
        .iter()
        .map(|name| format!("{{name: {name}, containerEdits: {{env: [{name}={tag}]}}}},"));
    format!(
        "cdiVersion: 0.5.0\nkind: {kind}\ncontainerEdits: {{env: [file={tag}]}}\ndevices: [{}]",
        devices.collect::<String>()
    )
}

fn env_for(dirs: &[PathBuf], names: &[&str]) -> Result<Vec<String>> {
    let names: Vec<QualifiedName> = names.iter().map(|name| name.parse()).collect::<Result<_>>()?;
    let registry = spec_files::load_for(dirs, &names, |_, bytes| Spec::parse(bytes));
    Ok(registry.edits_for(&names)?.into_iter().flat_map(|(_, edits)| edits.env).collect())
}

#[test]
fn a_later_directory_wins_device_by_device() -> Result<()> {
    let (_root, dirs) = dirs(&[
        ("low/a.yaml", spec("x.io/c", "low", &["a", "b", "c"])),
        ("high/a.yaml", spec("x.io/c", "high", &["b"])),
    ])?;
    let env = env_for(&dirs, &["x.io/c=a", "x.io/c=b", "x.io/c=c"])?;
    assert_eq!(env, ["file=low", "a=low", "file=high", "b=high", "c=low"]);
    Ok(())
}

#[test]
fn a_conflict_loses_only_the_contested_name() -> Result<()> {
    let (_root, dirs) = dirs(&[
        ("low/one.yaml", spec("x.io/c", "one", &["a", "b"])),
        ("low/two.yaml", spec("x.io/c", "two", &["b"])),
    ])?;
    assert_eq!(env_for(&dirs, &["x.io/c=a"])?, ["file=one", "a=one"]);
    let message = env_for(&dirs, &["x.io/c=b"]).unwrap_err().to_string();
    assert!(message.contains("one.yaml and ") && message.contains("two.yaml"), "{message}");
    Ok(())
}

#[test]
fn broken_files_stop_nothing_and_are_named_when_they_might_matter() -> Result<()> {
    let (root, dirs) = dirs(&[
        ("low/good.yaml", spec("x.io/c", "good", &["a"])),
        ("low/torn.json", "{\"kind\": \"x.io/c\"".into()),
        ("low/unrelated.json", "{\"kind\": \"y.io/c\"".into()),
        ("high/future.yaml", spec("x.io/c", "new", &["b"]).replace("0.5.0", "2.0.0")),
        ("high/empty.yaml", String::new()),
        ("high/short.yml", spec("x.io/c", "yml", &["b"])),
    ])?;
    nix::unistd::mkfifo(&root.path().join("high/pipe.json"), nix::sys::stat::Mode::S_IRWXU)?;
    assert_eq!(env_for(&dirs, &["x.io/c=a"])?, ["file=good", "a=good"]);

    let message = env_for(&dirs, &["x.io/c=b"]).unwrap_err().to_string();
    let message = message.replace(&root.path().display().to_string(), "");
    for part in [
        "searched /low, /missing, /high",
        "/low/good.yaml has only x.io/c=a",
        "/low/torn.json: ",
        "/high/future.yaml: cdiVersion \"2.0.0\"",
        "/high/empty.yaml: it is not a CDI spec",
        "/high/pipe.json: it is not a regular file",
        "/high/short.yml: only names that end in .json or .yaml",
    ] {
        assert!(message.contains(part), "{message:?} lacks {part:?}");
    }
    assert!(!message.contains("unrelated"), "{message}");
    Ok(())
}
