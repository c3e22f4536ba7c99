//! Running a helper program with a timeout.

use std::process::{Command, Output};
use std::time::Duration;

use anyhow::Result;
use gpushim_host::system::subprocess;

fn shell(script: &str, input: &[u8], timeout: Duration) -> Result<Output> {
    subprocess::run(Command::new("sh").args(["-c", script]), input, timeout)
}

#[test]
fn input_output_and_the_exit_code_are_passed() -> Result<()> {
    let input = vec![b'x'; 1 << 20];
    let output = shell("cat; echo why >&2; exit 3", &input, Duration::from_secs(30))?;
    assert_eq!((output.status.code(), output.stderr.as_slice()), (Some(3), &b"why\n"[..]));
    assert!(output.stdout == input);
    Ok(())
}

#[test]
fn a_program_that_is_suspended_for_a_while_is_waited_for() -> Result<()> {
    let script = "(while kill -CONT $$; do sleep 0.05; done) & kill -STOP $$; echo resumed";
    assert_eq!(shell(script, &[], Duration::from_secs(30))?.stdout, b"resumed\n");
    Ok(())
}

#[test]
fn a_program_that_hangs_is_given_up() {
    let error = shell("exec sleep 30", &[], Duration::from_millis(50)).unwrap_err();
    assert!(error.to_string().starts_with("sh did not finish"), "{error}");
}

#[test]
fn a_process_that_the_program_leaves_behind_is_not_waited_for() -> Result<()> {
    // The background process keeps the output open until the file is removed, after the call.
    let file = tempfile::NamedTempFile::new()?;
    let script = format!("while [ -e {} ]; do sleep 0.1; done & echo done", file.path().display());
    assert_eq!(shell(&script, &[], Duration::from_secs(30))?.stdout, b"done\n");
    Ok(())
}
