//! Our lines in the runtime's `--log` file, in runc's formats.

use std::ffi::c_int;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use gpushim_cdi::files::{self, Access};

use crate::plan::Decision;
use crate::state;
use crate::sys::is_same_file;

#[derive(Clone, Copy, Default)]
pub struct Log<'a> {
    pub path: Option<&'a Path>,
    pub json: bool,
}

impl Log<'_> {
    pub fn record(self, decisions: &[Decision]) {
        let lines = decisions.iter().map(|Decision { subject, reason, warning }| {
            (
                if *warning { "warning" } else { "info" },
                one_line(&["gpushim: ", subject, ": ", reason].concat()),
            )
        });
        if self.path.is_some() {
            return self.append(lines);
        }
        // As in runc, a warning goes to stderr only where there is no log file.
        for (_, message) in lines.filter(|(level, _)| *level == "warning") {
            let _ = writeln!(io::stderr(), "{message}");
        }
    }

    /// Reports `error` twice, as Docker shows only the file and Podman only stderr. Returns the
    /// exit code.
    pub fn fail(self, error: &anyhow::Error) -> c_int {
        let message = one_line(&format!("gpushim: {error:#}"));
        let _ = writeln!(io::stderr(), "{message}");
        self.append([("error", message)].into_iter());
        1
    }

    /// crun throws a hook's output away, so there the last error is kept in a file.
    pub fn fail_in_hook(self, error: &anyhow::Error) -> c_int {
        if is_same_file("/proc/self/fd/2", "/dev/null")
            && let Ok(dir) = state::dir()
        {
            let line = one_line(&format!("{error:#}")) + "\n";
            let _ = files::replace(&dir.join("last-hook-error"), line.as_bytes(), Access::PRIVATE);
        }
        self.fail(error)
    }

    fn append(self, lines: impl ExactSizeIterator<Item = (&'static str, String)>) {
        let Some(path) = self.path.filter(|_| lines.len() > 0) else { return };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut text = String::new();
        for (level, message) in lines {
            let message = &*serde_json::to_string(&message).unwrap_or_default();
            text.extend(match self.json {
                true => {
                    ["{\"level\":\"", level, "\",\"msg\":", message, ",\"time\":\"", &time, "\"}\n"]
                }
                false => ["time=\"", &time, "\" level=", level, " msg=", message, "\n"],
            });
        }
        let file = OpenOptions::new().create(true).append(true).mode(0o644).open(path);
        let _ = file.and_then(|mut file| file.write_all(text.as_bytes()));
    }
}

/// Messages quote users' text, which must neither start a line nor drive a terminal.
pub fn one_line(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut line = String::new();
    for character in text.chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line
}
