#![no_main]

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpushim::command::line::{CommandLine, Target, Verb};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let args: Vec<OsString> =
        bytes.split(|byte| *byte == b' ').map(|word| OsStr::from_bytes(word).into()).collect();
    if let Verb::Create(Target { id, .. })
    | Verb::Restore(Target { id, .. })
    | Verb::Exec { id, .. }
    | Verb::Delete { id } = CommandLine::parse(&args).verb
    {
        assert!(args[2..].iter().any(|arg| arg == id));
    }
});
