//! Fuzzes the reading of a runtime's command line.

#![no_main]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpushim::command_line::CommandLine;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let args: Vec<OsString> =
        bytes.split(|byte| *byte == b' ').map(|word| OsStr::from_bytes(word).into()).collect();
    if let Some(id) = CommandLine::parse(&args).id {
        assert!(args[2..].iter().any(|arg| arg == id));
    }
});
