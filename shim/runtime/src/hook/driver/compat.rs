//! CUDA's forward-compatibility libraries, with which an image runs on a kernel driver older than
//! its CUDA. Where they do not fit the driver, they make every CUDA call fail.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::note::Note;
use elf::{ElfStream, ParseError};
use serde::Deserialize;

use crate::plan::DriverMount;
use crate::rootfs::{Root, path_of};

const MAX_FILES: usize = 256;
const MAX_LIBRARY_BYTES: u64 = 1 << 30;
/// Far more than the headers and the note, which are all that is read.
const MAX_READ_BYTES: u64 = 1 << 20;

pub(super) struct Compat {
    dir: PathBuf,
    version: String,
    names: Vec<String>,
}

impl Compat {
    /// The image's counterpart of one of the host's libraries.
    pub fn replacement_of(&self, host_name: &str) -> Option<PathBuf> {
        let name = format!("{}.so.{}", host_name.split_once(".so.")?.0, self.version);
        self.names.contains(&name).then(|| self.dir.join(name))
    }

    pub fn files(&self) -> impl Iterator<Item = (&str, PathBuf)> {
        self.names.iter().map(|name| (name.as_str(), self.dir.join(name)))
    }
}

/// The image's libraries, if they should win over the host's.
pub(super) fn find(image: &Root, driver: &DriverMount) -> Option<Compat> {
    driver.compat_dirs.iter().find_map(|dir| {
        let names = library_names(image, dir)?;
        let versions = names.iter().filter_map(|name| name.strip_prefix("libcuda.so."));
        let version = versions.max_by_key(|version| numbers(version))?.to_owned();
        let library = image.own_file(&dir.join(format!("libcuda.so.{version}")))?;
        let file = File::open(path_of(&library)).ok()?;
        (file.metadata().ok()?.len() <= MAX_LIBRARY_BYTES).then_some(())?;
        // Another toolkit's mount leaves an empty file of just such a name.
        let fits = should_win(&version, supported_drivers(file).ok()?.as_deref(), &driver.version);
        fits.then(|| Compat { dir: dir.clone(), version, names })
    })
}

fn library_names(image: &Root, dir: &Path) -> Option<Vec<String>> {
    let entries = fs::read_dir(path_of(&image.own_dir(dir).ok()?)).ok()?.take(MAX_FILES);
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|name| name.starts_with("lib") && name.contains(".so")).collect();
    names.sort();
    Some(names)
}

/// `supported` lists the major versions of the kernel drivers that the library says it works with.
pub fn should_win(version: &str, supported: Option<&[u32]>, host_version: &str) -> bool {
    let (image, host) = (numbers(version), numbers(host_version));
    let (Some(image_major), Some(host_major)) = (image.first(), host.first()) else { return false };
    supported.map_or(image_major > host_major, |majors| majors.contains(host_major) && image > host)
}

fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map(str::parse).collect::<Result<_, _>>().unwrap_or_default()
}

/// From the note that NVIDIA puts in a forward-compatible `libcuda`. Fails for what is no library.
pub fn supported_drivers(library: impl Read + Seek) -> Result<Option<Vec<u32>>, ParseError> {
    ElfStream::open_stream(Rationed(library.take(MAX_READ_BYTES))).map(read_note)
}

fn read_note(mut elf: ElfStream<AnyEndian, impl Read + Seek>) -> Option<Vec<u32>> {
    #[derive(Deserialize)]
    struct Description {
        #[serde(rename = "driver", alias = "Driver")]
        drivers: Vec<u32>,
    }
    let section = *elf.section_header_by_name(".note.cuda.fwd_compatibility").ok()??;
    let Note::Unknown(note) = elf.section_data_as_notes(&section).ok()?.next()? else {
        return None;
    };
    let json = note.desc.split(|byte| *byte == 0).find(|part| !part.is_empty())?;
    Some(serde_json::from_slice::<Description>(json).ok()?.drivers)
}

/// A file of which only so much can be read, wherever in it that is.
struct Rationed<File>(io::Take<File>);

impl<File: Read> Read for Rationed<File> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<File: Seek> Seek for Rationed<File> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(to)
    }
}
