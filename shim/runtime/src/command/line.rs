//! Finding the few things that we need in a runtime's command line. Nothing is checked or changed:
//! the arguments go to the real runtime as they came, and it is the judge of them.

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

const DELETE: Flags = Flags { with_value: &[], switches: &["force", "f", "help", "h"] };

/// Only needed to tell a verb from the value of a flag that we do not know.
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
    /// The name that we were called by, then the arguments.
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
    Create(Target<'a>),
    Restore(Target<'a>),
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
pub struct Target<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    /// The bundle's `config.json`.
    pub file: PathBuf,
}

impl<'a> CommandLine<'a> {
    pub fn parse(args: &'a [OsString]) -> Self {
        let after_name = args.get(1..).unwrap_or_default();
        let is_verb = |word: &OsStr| VERBS.iter().any(|verb| word == *verb);
        let global = Scan::of(after_name, &GLOBAL, Some(&is_verb));
        let verb_at = global.operand.filter(|_| !global.has(&["help", "h", "version", "v", "V"]));
        let rest = &after_name[verb_at.unwrap_or(after_name.len())..];
        let verb = rest.split_first().and_then(|(verb, rest)| match verb.to_str()? {
            "create" | "run" => parse_target(rest).map(Verb::Create),
            "restore" => parse_target(rest).map(Verb::Restore),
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
}

fn parse_target(args: &[OsString]) -> Option<Target<'_>> {
    let scan = Scan::of(args, &CREATE, None);
    let bundle = scan.path(&["bundle", "b"]).unwrap_or(Path::new("."));
    let file = match scan.path(&["config", "f"]) {
        Some(file) if file != Path::new("config.json") => file.into(),
        _ => bundle.join("config.json"),
    };
    Some(Target { id: scan.id(args)?, bundle, file })
}

fn parse_exec(args: &[OsString]) -> Option<Verb<'_>> {
    // What follows the ID is the command, whose flags are its own.
    let scan = Scan::of(args, &EXEC, Some(&|_| false));
    Some(Verb::Exec { id: scan.id(args)?, process: scan.path(&["process", "p"])? })
}

#[derive(Default)]
struct Scan<'a> {
    flags: Vec<(&'a [u8], Option<&'a OsStr>)>,
    /// The first word that is no flag's value.
    operand: Option<usize>,
    /// The last word that follows a flag we do not know, and so may be its value or the operand.
    doubtful: Option<usize>,
}

impl<'a> Scan<'a> {
    /// With `ends`, the scan stops at the operand; it says whether a doubtful word is that.
    fn of(args: &'a [OsString], known: &Flags, ends: Option<&dyn Fn(&OsStr) -> bool>) -> Self {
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
                _ if std::mem::take(&mut after_unknown) && !ends.is_some_and(|ends| ends(word)) => {
                    scan.doubtful = Some(at);
                }
                _ => {
                    scan.operand.get_or_insert(at);
                    if ends.is_some() {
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

    /// `None` where the runtime will print its help, or complain, and start nothing.
    fn id(&self, args: &'a [OsString]) -> Option<&'a str> {
        args[self.operand.or(self.doubtful)?].to_str().filter(|_| !self.has(&["help", "h"]))
    }
}
