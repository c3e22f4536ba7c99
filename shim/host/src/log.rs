//! Sending `tracing` events to a runtime's `--log` file in runc's formats, or to standard error.
//!
//! Decisions are `info` events, and those that give a container less than it may expect are `warn`
//! events. A `warn` event during a start reaches the container's user, whichever module raises it.
//! `GPUSHIM_LOG=debug` adds each probe, and each error that is passed over.

use std::fmt::{self, Display};
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use gpushim_core::text::one_line;
use gpushim_core::wire::decision::Decision;
use nix::sys::stat::fstat;
use serde_json::json;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber, debug, info, warn};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub const VARIABLE: &str = "GPUSHIM_LOG";
/// On standard error, a debug line has this after the program's name.
pub const DEBUG_PREFIX: &str = "debug: ";

/// The warnings so far, or `None` unless a container is being started.
static CONTAINERS_WARNINGS: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// The file that a runtime's `--log` names.
pub struct LogFile {
    pub path: PathBuf,
    /// `--log-format json` was given.
    pub json: bool,
}

/// Call this once, before any event. `program` is the name that each message starts with.
pub fn init(program: &'static str, file: Option<LogFile>) {
    let setting = std::env::var_os(VARIABLE).unwrap_or_default();
    let setting = setting.to_string_lossy();
    let setting = setting.trim();
    let wants_debug = setting.eq_ignore_ascii_case("debug");
    let level = match (wants_debug, &file) {
        (true, _) => LevelFilter::DEBUG,
        (false, Some(_)) => LevelFilter::INFO,
        (false, None) => LevelFilter::WARN,
    };
    let subscriber = tracing_subscriber::registry().with(Output { program, file }).with(level);
    tracing::subscriber::set_global_default(subscriber).pass_over("cannot set up the log");
    if !wants_debug && !setting.is_empty() {
        warn!("{VARIABLE}={setting}: unknown value; use \"debug\", or unset it");
    }
}

/// From now on each warning also goes to standard error, once. At `create` that stream is the
/// container's own, so its log shows the line. At other calls an engine may parse the stream.
pub fn show_warnings_to_container() {
    // If the engine has closed the stream, a file that gpushim opens would take its descriptor.
    if fstat(io::stderr()).is_ok() {
        containers_warnings().get_or_insert_default();
    }
}

/// The warnings that have been shown to the container so far.
pub fn shown_warnings() -> Vec<String> {
    containers_warnings().clone().unwrap_or_default()
}

fn containers_warnings() -> MutexGuard<'static, Option<Vec<String>>> {
    CONTAINERS_WARNINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn decisions(decisions: &[Decision]) {
    for decision in decisions {
        if decision.warning {
            warn!("{decision}");
        } else {
            info!("{decision}");
        }
    }
}

pub trait PassOver<T> {
    /// Ignores an error: logs it at debug level, prefixed with `what`, and returns `None`.
    fn pass_over(self, what: impl Display) -> Option<T>;
}

impl<T, E: Display> PassOver<T> for Result<T, E> {
    fn pass_over(self, what: impl Display) -> Option<T> {
        self.inspect_err(|error| debug!("passed over: {what}: {error:#}")).ok()
    }
}

struct Output {
    program: &'static str,
    file: Option<LogFile>,
}

impl<S: Subscriber> Layer<S> for Output {
    /// A failure to write is ignored, as there is nowhere left to report it.
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => text.insert_str(0, &format!("{value:?}")),
            name => text += &format!(" {name}={value:?}"),
        });
        let (program, level, text) = (self.program, *event.metadata().level(), one_line(&text));
        let mut is_for_container = false;
        if level == Level::WARN
            && let Some(shown) = &mut *containers_warnings()
        {
            if shown.contains(&text) {
                return;
            }
            shown.push(text.clone());
            is_for_container = true;
        }
        // An error goes to both places, because Docker shows only the file and Podman only stderr.
        if self.file.is_none() || level == Level::ERROR || is_for_container {
            let prefix = match level {
                Level::DEBUG => DEBUG_PREFIX,
                Level::WARN => "warning: ",
                _ => "",
            };
            let _ = io::stderr().write_all(format!("{program}: {prefix}{text}\n").as_bytes());
        }
        if let Some(LogFile { path, json }) = &self.file {
            let _ = append(path, &runc_line(level, &format!("{program}: {text}"), *json));
        }
    }
}

fn runc_line(level: Level, message: &str, as_json: bool) -> String {
    let level = if level == Level::WARN { "warning".into() } else { level.as_str().to_lowercase() };
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    if as_json {
        format!("{}\n", json!({ "level": level, "msg": message, "time": time }))
    } else {
        format!("time=\"{time}\" level={level} msg={}\n", json!(message))
    }
}

/// The file is not kept open. If the engine has closed a standard stream, the file would take that
/// descriptor, and receive whatever is written to the stream.
fn append(path: &Path, line: &str) -> io::Result<()> {
    OpenOptions::new().create(true).append(true).mode(0o644).open(path)?.write_all(line.as_bytes())
}
