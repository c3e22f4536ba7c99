//! Reading the soname of a shared library.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use elf::ElfStream;
use elf::abi::{DT_SONAME, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use elf::file::Class;

/// Returns `None` for a library without a soname, and fails for anything but a 64-bit ELF file.
pub fn read(path: &Path) -> Result<Option<String>> {
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path)?)?;
    ensure!(elf.ehdr.class == Class::ELF64, "not 64-bit");
    let offset =
        elf.dynamic()?.and_then(|table| table.iter().find(|entry| entry.d_tag == DT_SONAME));
    let sections = elf.section_headers();
    let dynamic = sections.iter().find(|section| section.sh_type == SHT_DYNAMIC);
    let strings = dynamic.and_then(|section| sections.get(section.sh_link as usize)).copied();
    let (Some(offset), Some(strings)) = (offset, strings) else { return Ok(None) };
    Ok(Some(elf.section_data_as_strtab(&strings)?.get(offset.d_val() as usize)?.to_owned()))
}
