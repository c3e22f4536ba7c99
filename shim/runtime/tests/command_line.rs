//! Reading the command lines of runc, crun and youki.

use std::ffi::OsString;
use std::path::Path;

use gpushim::command_line::{BundleArgs, CheckpointArgs, CommandLine, Verb};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

fn args(line: &str) -> Vec<OsString> {
    format!("gpushim {line}").split_whitespace().map(OsString::from).collect()
}

fn create<'a>(id: &'a str, bundle: &'a str) -> Verb<'a> {
    Verb::Create(BundleArgs {
        id,
        dir: Path::new(bundle),
        config: Path::new(bundle).join("config.json"),
    })
}

#[test]
fn the_verb_the_bundle_and_the_id_are_found() {
    for (line, expected) in [
        ("create ID", create("ID", ".")),
        ("run ID -b B", create("ID", "B")),
        ("run -db B ID", create("ID", "B")),
        ("create -bB ID", create("ID", "B")),
        ("create -b A --bundle B ID", create("ID", "B")),
        ("create --bundle B -- -ID", create("-ID", "B")),
        ("create create", create("create", ".")),
        ("--new-flag value create --newer value ID", create("ID", ".")),
        ("--new-switch create --newer ID", create("ID", ".")),
        (
            "run -f other.json ID",
            Verb::Create(BundleArgs { id: "ID", dir: Path::new("."), config: "other.json".into() }),
        ),
        ("--root create state ID", Verb::Other),
        ("--log create delete -f create", Verb::Delete { id: "create" }),
        ("kill create KILL", Verb::Other),
        ("help create", Verb::Other),
        ("create --help ID", Verb::Other),
        ("--version create ID", Verb::Other),
        ("create --bundle", Verb::Other),
        ("", Verb::Other),
    ] {
        assert_eq!(CommandLine::parse(&args(line)).verb, expected, "{line}");
    }
}

#[test]
fn a_checkpoints_directory_is_found_among_crius_flags() {
    let dir = Some(Path::new("D"));
    let checkpoint =
        |image_dir, stops| Verb::Checkpoint(CheckpointArgs { id: "ID", image_dir, stops });
    let target = BundleArgs { id: "ID", dir: Path::new("B"), config: "B/config.json".into() };
    for (line, expected) in [
        ("checkpoint ID", checkpoint(None, true)),
        ("checkpoint --image-path D --work-path W --tcp-established ID", checkpoint(dir, true)),
        ("checkpoint --file-locks ID --empty-ns network --image-path=D", checkpoint(dir, true)),
        ("checkpoint --leave-running=false ID", checkpoint(None, true)),
        ("checkpoint --leave-running ID", checkpoint(None, false)),
        ("checkpoint --pre-dump --parent-path ../1 ID", checkpoint(None, false)),
        ("checkpoint --help", Verb::Other),
        ("restore -d --image-path D -b B --no-pivot ID", Verb::Restore { target, image_dir: dir }),
    ] {
        assert_eq!(CommandLine::parse(&args(line)).verb, expected, "{line}");
    }
}

#[test]
fn the_container_of_any_verb_is_found() {
    for line in [
        "state ID",
        "--root R start ID",
        "kill ID KILL",
        "kill -a ID 9",
        "kill --all ID",
        "delete -f ID",
        "ps -f json ID",
        "ps --format json ID -o pid",
        "events --stats ID",
        "events --interval 5s ID",
        "update -r - ID",
        "update --memory 1G --pids-limit=4 ID",
        "checkpoint --image-path P --leave-running ID",
        "exec -e A=1 ID ls",
    ] {
        assert_eq!(CommandLine::parse(&args(line)).id, Some("ID"), "{line}");
    }
    for line in ["list", "features", "help state", "state --help ID", "--version state ID"] {
        assert_eq!(CommandLine::parse(&args(line)).id, None, "{line}");
    }
}

#[test]
fn an_exec_gets_exactly_one_process_file_before_its_id() {
    for (line, process, expected) in [
        ("exec --process P --detach ID", Some("P"), "exec --process NEW --detach ID"),
        ("--root P exec -t -p=P ID", Some("P"), "--root P exec -t -p=NEW ID"),
        ("exec -dpP ID", Some("P"), "exec -dpNEW ID"),
        ("exec ID ls --process P", None, "exec --process NEW ID ls --process P"),
        ("exec -e A=1 -- ID ls", None, "exec -e A=1 --process NEW -- ID ls"),
    ] {
        let given = args(line);
        let Verb::Exec(exec) = CommandLine::parse(&given).verb else { panic!("{line}") };
        assert_eq!((exec.id, exec.process), ("ID", process.map(Path::new)), "{line}");
        assert_eq!(exec.with_process(&given, Path::new("NEW")), args(expected));
    }
}

fn flag(name: &'static str, value: &'static str) -> impl Strategy<Value = String> {
    (select(vec!["-", "--"]), select(vec![" ", "="]))
        .prop_map(move |(dashes, gap)| format!("{dashes}{name}{gap}{value}"))
}

proptest! {
    #[test]
    fn order_and_spelling_make_no_difference(
        global in (flag("root", "run"), flag("log", "create"), subsequence(vec!["--debug", "--systemd-cgroup", "--rootless auto"], 0..3))
            .prop_flat_map(|(root, log, rest)| Just([vec![root, log], rest.into_iter().map(String::from).collect()].concat()).prop_shuffle()),
        own in (flag("bundle", "exec"), flag("pid-file", "-b"), flag("preserve-fds", "2"))
            .prop_flat_map(|(a, b, c)| Just(vec![a, b, c, "--no-pivot".into(), "ID".into()]).prop_shuffle()),
    ) {
        let args = args(&format!("{} create {}", global.join(" "), own.join(" ")));
        let line = CommandLine::parse(&args);
        prop_assert_eq!(line.verb, create("ID", "exec"));
        prop_assert_eq!((line.root, line.log), (Some(Path::new("run")), Some(Path::new("create"))));
    }

    #[test]
    fn an_id_is_always_one_of_the_arguments(line in "((-{0,2}[bdp=é]{0,3}|create|exec|--process) ){0,7}") {
        let args = args(&line);
        if let Some(id) = CommandLine::parse(&args).id {
            prop_assert!(args[2..].iter().any(|arg| arg == id));
        }
    }

    #[test]
    fn a_new_process_file_is_the_one_that_is_read(line in "((-{0,2}[dtpe=P]{1,3}|--process|--) ){0,5}") {
        let given = args(&format!("exec {line} ID"));
        if let Verb::Exec(before) = CommandLine::parse(&given).verb && !before.has_unknown_flag {
            let changed = before.with_process(&given, Path::new("/new"));
            let Verb::Exec(after) = CommandLine::parse(&changed).verb else { panic!("{changed:?}") };
            prop_assert_eq!((after.id, after.process), (before.id, Some(Path::new("/new"))));
        }
    }
}
