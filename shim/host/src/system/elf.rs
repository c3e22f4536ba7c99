//! Reading the headers of an ELF file that is not trusted.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Result, ensure};
use elf::abi::{DT_SONAME, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use elf::file::Class;
use elf::{ElfStream, ParseError};

const MAX_LIBRARY_BYTES: u64 = 1 << 30;
/// Only the headers, a note and the dynamic strings are read, and they are far smaller than this.
const MAX_READ_BYTES: u64 = 4 << 20;

/// `path` must lead to a regular file.
pub fn open_library(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_LIBRARY_BYTES, "it is over the limit of 1 GiB");
    Ok(file)
}

pub fn parse(file: impl Read + Seek) -> Result<ElfStream<AnyEndian, impl Read + Seek>, ParseError> {
    ElfStream::open_stream(LimitedReader(file.take(MAX_READ_BYTES)))
}

/// Returns `None` for a library without a soname, and fails for anything but a 64-bit ELF file.
pub fn soname(path: &Path) -> Result<Option<String>> {
    let mut elf = parse(open_library(path)?)?;
    ensure!(elf.ehdr.class == Class::ELF64, "not 64-bit");
    let offset =
        elf.dynamic()?.and_then(|table| table.iter().find(|entry| entry.d_tag == DT_SONAME));
    let sections = elf.section_headers();
    let dynamic = sections.iter().find(|section| section.sh_type == SHT_DYNAMIC);
    let strings = dynamic.and_then(|section| sections.get(section.sh_link as usize)).copied();
    let (Some(offset), Some(strings)) = (offset, strings) else { return Ok(None) };
    Ok(Some(elf.section_data_as_strtab(&strings)?.get(offset.d_val() as usize)?.to_owned()))
}

/// A seekable file that allows only a limited number of bytes to be read in total.
struct LimitedReader<File>(io::Take<File>);

impl<File: Read> Read for LimitedReader<File> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<File: Seek> Seek for LimitedReader<File> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(to)
    }
}
