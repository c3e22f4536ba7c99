use std::process::Command;

use elf::ElfBytes;
use elf::abi::{PT_DYNAMIC, PT_INTERP};
use elf::endian::AnyEndian;

#[test]
fn the_runtime_needs_no_loader_and_runs() {
    let program = env!("CARGO_BIN_EXE_gpushim");
    let bytes = std::fs::read(program).unwrap();
    let segments = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap().segments().unwrap();
    assert!(segments.iter().all(|segment| ![PT_INTERP, PT_DYNAMIC].contains(&segment.p_type)));

    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "runtimes = ['echo']").unwrap();
    let output =
        Command::new(program).env("GPUSHIM_CONFIG", config.path()).arg("list").output().unwrap();
    assert_eq!(output.stdout, b"list\n");
}
