//! The flags and verbs that gpushim knows.

/// The flags of runc, crun and youki at one level of the command line, without their dashes.
pub struct Flags {
    pub with_value: &'static [&'static str],
    pub switches: &'static [&'static str],
}

pub const GLOBAL: Flags = Flags {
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

pub const CREATE: Flags = Flags {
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

pub const EXEC: Flags = Flags {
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
pub const CRIU: Flags = Flags {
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

pub const DELETE: Flags = Flags { with_value: &[], switches: &["force", "f", "help", "h"] };

/// The flags of every other verb that names a container.
pub const OTHER: Flags = Flags { with_value: &[], switches: &["all", "a", "stats", "help", "h"] };

/// After an unknown flag, this list tells a verb from the value of that flag.
pub const VERBS: &[&str] = &[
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
