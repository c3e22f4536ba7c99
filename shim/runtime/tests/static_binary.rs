//! How the `gpushim` binary is linked.

use std::process::Command;

use elf::ElfBytes;
use elf::abi::{DT_NEEDED, ET_DYN, PT_INTERP};
use elf::endian::AnyEndian;

#[test]
fn the_runtime_is_a_static_pie_and_runs() {
    let program = env!("CARGO_BIN_EXE_gpushim");
    let bytes = std::fs::read(program).unwrap();
    let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).unwrap();
    assert_eq!(elf.ehdr.e_type, ET_DYN);
    assert!(elf.segments().unwrap().iter().all(|segment| segment.p_type != PT_INTERP));
    assert!(elf.dynamic().unwrap().unwrap().iter().all(|entry| entry.d_tag != DT_NEEDED));

    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "runtimes = ['echo']").unwrap();
    let output =
        Command::new(program).env("GPUSHIM_CONFIG", config.path()).arg("list").output().unwrap();
    assert_eq!(output.stdout, b"list\n");
}
