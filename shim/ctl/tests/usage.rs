//! How gpushimctl reports a mistake on its command line.

use std::process::Command;

#[test]
fn a_bad_request_is_refused_in_one_line_before_the_host_is_read() {
    let mut explain = Command::new(env!("CARGO_BIN_EXE_gpushimctl"));
    explain.env("GPUSHIM_CONFIG", "/dev/null").args(["explain", "--peers", "nvlnk\u{1b}"]);
    let output = explain.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(
        String::from_utf8(output.stderr).unwrap(),
        "gpushimctl: gpushim/peers=nvlnk\\u{1b}: unknown value \"nvlnk\\u{1b}\"; did you mean \"nvlink\"? \
         use \"none\" or \"nvlink\" or \"all\"\n"
    );
}
