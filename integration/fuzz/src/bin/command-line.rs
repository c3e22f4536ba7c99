//! Fuzzes the reading of a runtime's command line.

#![no_main]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpushim::command_line::{BundleArgs, CommandLine, Verb};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let args: Vec<OsString> =
        bytes.split(|byte| *byte == b' ').map(|word| OsStr::from_bytes(word).into()).collect();
    if let Verb::Create(BundleArgs { id, .. })
    | Verb::Restore { target: BundleArgs { id, .. }, .. }
    | Verb::Exec { id, .. }
    | Verb::Delete { id } = CommandLine::parse(&args).verb
    {
        assert!(args[2..].iter().any(|arg| arg == id));
    }
});
