//! Our lines in the runtime's `--log` file, in runc's formats.

use std::ffi::c_int;
use std::fmt::Debug;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::line::CommandLine;

#[derive(Default)]
pub struct Log {
    path: Option<PathBuf>,
    json: bool,
    /// Opened at the first line, as most calls write none.
    file: OnceLock<Option<File>>,
}

impl Log {
    pub fn new(line: &CommandLine) -> Self {
        Self { path: line.log.map(PathBuf::from), json: line.json_log, ..Self::default() }
    }

    /// Sends `tracing` events here from now on.
    pub fn record_events(&self) {
        let copy = Self { path: self.path.clone(), json: self.json, ..Self::default() };
        let _ = tracing::subscriber::set_global_default(copy);
    }

    /// Reports `error` twice, as Docker shows only the file and Podman only stderr. Returns the
    /// exit code.
    pub fn fail(&self, error: &anyhow::Error) -> c_int {
        let message = format!("gpushim: {}", one_line(&format!("{error:#}")));
        let _ = writeln!(io::stderr(), "{message}");
        self.write("error", &message);
        1
    }

    fn write(&self, level: &str, message: &str) {
        let open = || {
            OpenOptions::new().create(true).append(true).mode(0o644).open(self.path.as_ref()?).ok()
        };
        let Some(mut file) = self.file.get_or_init(open).as_ref() else { return };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let message = serde_json::to_string(message).unwrap_or_default();
        let line = match self.json {
            true => format!("{{\"level\":\"{level}\",\"msg\":{message},\"time\":\"{time}\"}}\n"),
            false => format!("time=\"{time}\" level={level} msg={message}\n"),
        };
        let _ = file.write_all(line.as_bytes());
    }
}

/// Messages quote users' text, which must neither start a line nor drive a terminal.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line
}

/// We have events and no spans, and `tracing-subscriber` would add to every container's start.
impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.path.is_some() || *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event) {
        let mut message = String::from("gpushim: ");
        event.record(&mut |_: &Field, value: &dyn Debug| {
            message += &one_line(&format!("{value:?}"))
        });
        let warning = *event.metadata().level() <= Level::WARN;
        // As in runc, a warning goes to stderr only where there is no log file.
        if self.path.is_none() {
            let _ = writeln!(io::stderr(), "{message}");
        }
        self.write(if warning { "warning" } else { "info" }, &message);
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
