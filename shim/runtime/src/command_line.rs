//! Finding the few things that gpushim needs in a runtime's command line. Nothing is validated or
//! changed here: the low-level runtime gets the arguments exactly as they were given.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The flags of runc, crun and youki at one level of the command line, without their dashes.
struct Flags {
    with_value: &'static [&'static str],
    switches: &'static [&'static str],
}

const GLOBAL: Flags = Flags {
    with_value: &[
        "root",
        "r",
        "log",
        "l",
        "log-format",
        "log-level",
        "criu",
        "rootless",
        "cgroup-manager",
    ],
    switches: &["debug", "systemd-cgroup", "s", "systemd-log", "help", "h", "version", "v", "V"],
};

const CREATE: Flags = Flags {
    with_value: &[
        "bundle",
        "b",
        "config",
        "f",
        "console-socket",
        "c",
        "pid-file",
        "p",
        "pidfd-socket",
        "preserve-fds",
    ],
    switches: &["detach", "d", "keep", "no-pivot", "no-new-keyring", "no-subreaper", "help", "h"],
};

const EXEC: Flags = Flags {
    with_value: &[
        "process",
        "p",
        "console-socket",
        "pidfd-socket",
        "pid-file",
        "cwd",
        "env",
        "e",
        "user",
        "u",
        "additional-gids",
        "g",
        "process-label",
        "apparmor",
        "cap",
        "c",
        "preserve-fds",
        "cgroup",
    ],
    switches: &["tty", "t", "detach", "d", "no-new-privs", "ignore-paused", "help", "h"],
};

/// `checkpoint` and `restore`.
const CRIU: Flags = Flags {
    with_value: &[
        "bundle",
        "b",
        "config",
        "f",
        "console-socket",
        "empty-ns",
        "image-path",
        "lsm-mount-context",
        "lsm-profile",
        "manage-cgroups-mode",
        "network-lock",
        "page-server",
        "parent-path",
        "pid-file",
        "status-fd",
        "work-path",
    ],
    switches: &["leave-running", "pre-dump", "detach", "d", "help", "h"],
};

const DELETE: Flags = Flags { with_value: &[], switches: &["force", "f", "help", "h"] };

/// After an unknown flag, this list tells a verb from the value of that flag.
const VERBS: &[&str] = &[
    "checkpoint",
    "create",
    "delete",
    "events",
    "exec",
    "features",
    "help",
    "info",
    "init",
    "kill",
    "list",
    "mounts",
    "pause",
    "ps",
    "restore",
    "resume",
    "run",
    "spec",
    "start",
    "state",
    "update",
];

#[derive(Debug, Default, PartialEq)]
pub struct CommandLine<'a> {
    /// The name that gpushim was called by, and then the arguments.
    pub args: &'a [OsString],
    pub root: Option<&'a Path>,
    pub log: Option<&'a Path>,
    pub json_log: bool,
    pub systemd_cgroup: bool,
    pub verb: Verb<'a>,
}

#[derive(Debug, Default, PartialEq)]
pub enum Verb<'a> {
    /// `create` or `run`.
    Create(BundleArgs<'a>),
    Restore {
        target: BundleArgs<'a>,
        image_dir: Option<&'a Path>,
    },
    Checkpoint(CheckpointArgs<'a>),
    /// `exec --process`. Without that flag the runtime reads the edited bundle itself.
    Exec {
        id: &'a str,
        process: &'a Path,
    },
    Delete {
        id: &'a str,
    },
    #[default]
    Other,
}

#[derive(Debug, PartialEq)]
pub struct BundleArgs<'a> {
    pub id: &'a str,
    pub dir: &'a Path,
    /// The bundle's `config.json`, or the file that crun's `--config` names.
    pub config: PathBuf,
}

#[derive(Debug, PartialEq)]
pub struct CheckpointArgs<'a> {
    pub id: &'a str,
    pub image_dir: Option<&'a Path>,
    /// Whether the runtime will stop the container afterwards.
    pub stops: bool,
}

impl<'a> CommandLine<'a> {
    pub fn parse(args: &'a [OsString]) -> Self {
        let after_name = args.get(1..).unwrap_or_default();
        let is_verb = |word: &OsStr| VERBS.iter().any(|verb| word == *verb);
        let global = Scan::of(after_name, &GLOBAL, Some(&is_verb));
        let only_prints = global.has(&["help", "h", "version", "v", "V"]);
        let verb_at = if only_prints { None } else { global.operand };
        let rest = &after_name[verb_at.unwrap_or(after_name.len())..];
        let verb = rest.split_first().and_then(|(verb, rest)| match verb.to_str()? {
            "create" | "run" => parse_bundle_args(rest, &CREATE).map(Verb::Create),
            "restore" => Some(Verb::Restore {
                target: parse_bundle_args(rest, &CRIU)?,
                image_dir: Scan::of(rest, &CRIU, None).path(&["image-path"]),
            }),
            "checkpoint" => parse_checkpoint(rest).map(Verb::Checkpoint),
            "exec" => parse_exec(rest),
            "delete" => Some(Verb::Delete { id: Scan::of(rest, &DELETE, None).id(rest)? }),
            _ => None,
        });
        Self {
            args,
            root: global.path(&["root", "r"]),
            log: global.path(&["log", "l"]),
            json_log: global.value(&["log-format"]).is_some_and(|format| format == "json"),
            systemd_cgroup: global.has(&["systemd-cgroup", "s"])
                || global.value(&["cgroup-manager"]).is_some_and(|manager| manager == "systemd"),
            verb: verb.unwrap_or_default(),
        }
    }

    /// A link named `gpushim-crun` asks for crun as the low-level runtime.
    pub fn wanted_runtime(&self) -> Option<&OsStr> {
        let called_as = Path::new(self.args.first()?).file_name()?;
        called_as.as_bytes().strip_prefix(b"gpushim-").map(OsStr::from_bytes)
    }
}

fn parse_bundle_args<'a>(args: &'a [OsString], flags: &Flags) -> Option<BundleArgs<'a>> {
    let scan = Scan::of(args, flags, None);
    let dir = scan.path(&["bundle", "b"]).unwrap_or(Path::new("."));
    let config = match scan.path(&["config", "f"]) {
        Some(file) if file != Path::new("config.json") => file.into(),
        _ => dir.join("config.json"),
    };
    Some(BundleArgs { id: scan.id(args)?, dir, config })
}

fn parse_checkpoint(args: &[OsString]) -> Option<CheckpointArgs<'_>> {
    let scan = Scan::of(args, &CRIU, None);
    let stops = !scan.has(&["leave-running"]) && !scan.has(&["pre-dump"]);
    Some(CheckpointArgs { id: scan.id(args)?, image_dir: scan.path(&["image-path"]), stops })
}

fn parse_exec(args: &[OsString]) -> Option<Verb<'_>> {
    // The scan stops at the ID, because any flags after it belong to the command that is run.
    let scan = Scan::of(args, &EXEC, Some(&|_| false));
    Some(Verb::Exec { id: scan.id(args)?, process: scan.path(&["process", "p"])? })
}

/// The flags and the first operand at one level of the command line.
#[derive(Default)]
struct Scan<'a> {
    flags: Vec<(&'a [u8], Option<&'a OsStr>)>,
    /// The index of the first word that is neither a flag nor a flag's value.
    operand: Option<usize>,
    /// The index of the last word that follows an unknown flag. It may be that flag's value or the operand.
    doubtful: Option<usize>,
}

impl<'a> Scan<'a> {
    /// If `is_operand` is given, the scan stops at the operand. That function then decides whether a word
    /// after an unknown flag is the operand.
    fn of(
        args: &'a [OsString],
        known: &Flags,
        is_operand: Option<&dyn Fn(&OsStr) -> bool>,
    ) -> Self {
        let mut scan = Self::default();
        let mut after_unknown = false;
        let mut words = args.iter().enumerate();
        while let Some((at, word)) = words.next() {
            match word.as_bytes() {
                b"--" => {
                    scan.operand = scan.operand.or(words.next().map(|(at, _)| at));
                    break;
                }
                [b'-', _, ..] => {
                    let next = || words.next().map(|(_, value)| value.as_os_str());
                    after_unknown = !scan.read_flag(word.as_bytes(), known, next);
                }
                _ if std::mem::take(&mut after_unknown)
                    && !is_operand.is_some_and(|test| test(word)) =>
                {
                    scan.doubtful = Some(at);
                }
                _ => {
                    scan.operand.get_or_insert(at);
                    if is_operand.is_some() {
                        break;
                    }
                }
            }
        }
        scan
    }

    /// Returns false for an unknown flag whose value may be the next word.
    fn read_flag(
        &mut self,
        word: &'a [u8],
        known: &Flags,
        next: impl FnOnce() -> Option<&'a OsStr>,
    ) -> bool {
        let among =
            |names: &[&str], name: &[u8]| names.iter().any(|known| known.as_bytes() == name);
        // Go takes one dash or two, before a long name or a short one.
        let (long, body) =
            word.strip_prefix(b"--").map_or((false, &word[1..]), |body| (true, body));
        let mut parts = body.splitn(2, |byte| *byte == b'=');
        let (name, attached) =
            (parts.next().unwrap_or_default(), parts.next().map(OsStr::from_bytes));
        if among(known.with_value, name) {
            self.flags.push((name, attached.or_else(next)));
            return true;
        }
        if among(known.switches, name) {
            self.flags.push((name, attached));
            return true;
        }
        // crun and youki also take `-db DIR` and `-bDIR`.
        let switches = body.iter().take_while(|letter| among(known.switches, &[**letter])).count();
        match body[switches..].split_at_checked(1) {
            Some((letter, value)) if !long && among(known.with_value, letter) => {
                let value = Some(OsStr::from_bytes(value)).filter(|value| !value.is_empty());
                self.flags.push((letter, value.or_else(next)));
                true
            }
            None => !long,
            Some(_) => attached.is_some(),
        }
    }

    fn last(&self, names: &[&str]) -> Option<Option<&'a OsStr>> {
        let named = |flag: &[u8]| names.iter().any(|name| name.as_bytes() == flag);
        self.flags.iter().rev().find(|(flag, _)| named(flag)).map(|(_, value)| *value)
    }

    fn has(&self, names: &[&str]) -> bool {
        self.last(names).is_some_and(|value| value.is_none_or(|value| value != "false"))
    }

    fn value(&self, names: &[&str]) -> Option<&'a OsStr> {
        self.last(names)?.filter(|value| !value.is_empty())
    }

    fn path(&self, names: &[&str]) -> Option<&'a Path> {
        self.value(names).map(Path::new)
    }

    /// Returns `None` if the runtime will start nothing, because it will print its help or lacks an ID.
    fn id(&self, args: &'a [OsString]) -> Option<&'a str> {
        if self.has(&["help", "h"]) {
            return None;
        }
        args[self.operand.or(self.doubtful)?].to_str()
    }
}
