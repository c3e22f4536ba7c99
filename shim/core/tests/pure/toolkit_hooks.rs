//! Reading the command lines of the toolkit's CDI hooks, and putting gpushim in their place.

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpushim_cdi::bundle::Document;
use gpushim_core::apply;
use gpushim_core::facts::specs::SpecDevices;
use gpushim_core::lower::{Target, lower};
use gpushim_core::plan::{Plan, toolkit_hooks};
use gpushim_core::wire::state::StateLocation;
use gpushim_core::wire::toolkit_hook::{Link, Task};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

fn parse(line: &str) -> Option<Result<Task>> {
    let args = words(line);
    Task::parse(&Path::new("/usr/bin").join(&args[0]), &args)
}

#[test]
fn each_spelling_of_a_hook_is_understood() {
    let link = |target: &str, path: &str| Link { path: path.into(), target: target.into() };
    let compat =
        |dir: &str| Task::EnableCudaCompat { dir: dir.into(), driver_version: "570.1".into() };
    for (line, task) in [
        (
            "create-symlinks --link ../a::/x/a -link=b::/b,c::c",
            Task::CreateSymlinks(vec![link("../a", "/x/a"), link("b", "/b"), link("c", "/c")]),
        ),
        (
            "--debug update-ldcache --ldconfig-path /sbin/x --folder /a --quiet --folder=/b",
            Task::UpdateLdcache(vec!["/a".into(), "/b".into()]),
        ),
        ("update-ldcache", Task::UpdateLdcache(Vec::new())),
        ("enable-cuda-compat --host-driver-version=570.1", compat("/usr/local/cuda/compat")),
        (
            "enable-cuda-compat --cuda-compat-container-root /c --host-driver-version 570.1",
            compat("/c"),
        ),
        ("enable-cuda-compat --host-driver-version=", Task::Noop),
        (
            "chmod --mode 4755 --path /dev/dri",
            Task::Chmod { mode: 0o755, paths: vec!["/dev/dri".into()] },
        ),
        ("disable-device-node-modification", Task::DisableDeviceNodeModification),
        ("-d update-application-profile", Task::UpdateApplicationProfile),
        ("noop", Task::Noop),
        ("new --flag", Task::Unknown("gpushim does not know the hook \"new\"".into())),
    ] {
        for program in ["nvidia-cdi-hook", "nvidia-ctk hook", "nvidia-ctk --config /c -d hook"] {
            let parsed = parse(&format!("{program} {line}")).expect("a hook");
            assert_eq!(parsed.expect(line), task, "{program} {line}");
        }
    }
}

#[test]
fn a_wrong_argument_is_named() {
    for (line, cause) in [
        ("create-symlinks --link a", "TARGET::PATH"),
        ("create-symlinks --link a::b::c", "TARGET::PATH"),
        ("create-symlinks --link a::/b/..", "TARGET::PATH"),
        ("create-symlinks --link", "--link needs a value"),
        ("update-ldcache --folder=/a\n/b", "is not a path"),
        ("update-ldcache --new x", "update-ldcache: unknown argument \"--new\""),
        ("chmod --path /a", "--mode must be an octal number"),
        ("chmod --mode 9", "--mode must be an octal number"),
    ] {
        let error = parse(&format!("nvidia-cdi-hook {line}")).expect("a hook").expect_err(line);
        assert!(format!("{error:#}").contains(cause), "{line}: {error:#}");
    }
}

#[test]
fn other_commands_are_not_the_toolkits_hooks() {
    for line in ["nvidia-ctk", "nvidia-ctk cdi generate", "my-nvidia-ctk hook noop", "sh noop"] {
        assert!(parse(line).is_none(), "{line}");
    }
}

#[test]
fn only_a_hook_whose_program_is_missing_is_replaced_and_it_keeps_its_place() -> Result<()> {
    let hook = |path: &str, line: &str| json!({ "path": path, "args": words(line), "timeout": 5 });
    let mut scenario = Scenario::new();
    scenario.bundle["hooks"] = json!({
        "createContainer": [
            hook("/opt/nvidia-ctk", "nvidia-ctk hook noop"),
            hook("/usr/bin/nvidia-ctk", "other-name hook new"),
            hook("/usr/bin/nvidia-ctk", "nvidia-ctk system create-device-nodes"),
        ],
        "startContainer": [hook("/usr/bin/nvidia-ctk", "nvidia-ctk hook noop")],
    });
    let (container, mut plan) = (&scenario.container(), Plan::default());
    let missing = [PathBuf::from("/usr/bin/nvidia-ctk")];
    toolkit_hooks::stand_in(&mut plan, container, &SpecDevices::default(), &missing)?;
    assert!(warnings(&plan).contains("does not know the hook \"new\""));

    let target = Target::Bundle {
        container,
        config: "/bundle/config.json".as_ref(),
        program: "/usr/bin/gpushim".as_ref(),
        state: &StateLocation::new("/run/gpushim".into(), None),
    };
    let mut document = Document::parse(&scenario.bundle.to_string())?;
    apply::bundle::apply(&lower(&plan, target)?, container, &mut document)?;
    let mut expected = scenario.bundle["hooks"].clone();
    expected["createContainer"][1] = hook("/usr/bin/gpushim", "nvidia-ctk hook new");
    expected["createContainer"][1]["env"] = json!([gpushim_cdi::DEFAULT_HOOK_ENV]);
    for stage in ["createContainer", "startContainer"] {
        assert_eq!(document.get::<Value>(&["hooks", stage])?, expected[stage]);
    }
    Ok(())
}

proptest! {
    #[test]
    fn links_come_out_as_they_went_in(
        links in prop::collection::vec(("[-a-z./=]{1,8}", "(/[a-z=]{1,4}){1,3}", any::<bool>()), 0..5),
    ) {
        let mut line = "nvidia-cdi-hook create-symlinks".to_owned();
        for (target, path, joined) in &links {
            line += &format!(" --link{}{target}::{path}", if *joined { '=' } else { ' ' });
        }
        let links = links.iter().map(|(target, path, _)| Link { path: path.into(), target: target.into() });
        prop_assert_eq!(parse(&line).unwrap().unwrap(), Task::CreateSymlinks(links.collect()));
    }

    #[test]
    fn both_programs_read_any_arguments_alike(
        line in "(chmod|update-ldcache|create-symlinks|-d|--config)( (--?(mode|path|folder|link|config)=?)?[-=:,/.7aé\n]{0,4}){0,5}",
    ) {
        let read = |program| parse(&format!("{program} {line}")).unwrap().map_err(|e| format!("{e:#}"));
        prop_assert_eq!(read("nvidia-cdi-hook"), read("nvidia-ctk hook"));
    }
}
