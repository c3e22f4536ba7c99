//! CUDA's forward-compatibility libraries. They let an image run on a kernel driver that is older than
//! the image's CUDA, but they make every CUDA call fail on a driver that they do not support.

use std::fs;
use std::io::{Read, Seek};
use std::path::Path;

use elf::endian::AnyEndian;
use elf::note::Note;
use elf::{ElfStream, ParseError};
use gpushim_core::vendor::cuda_compat;
use gpushim_core::wire::driver::DriverMount;
use serde::Deserialize;

use crate::driver_layout::Compat;
use crate::log::PassOver;
use crate::system::elf::{open_library, parse};
use crate::system::rootfs::{Root, path_of};

const MAX_FILES: usize = 256;

/// The image's compat libraries, if they should be used instead of the host's.
pub(super) fn find(image: &Root, driver: &DriverMount) -> Option<Compat> {
    driver.compat_dirs.iter().find_map(|dir| find_in(image, dir, &driver.version))
}

/// The compat libraries in the image's `dir`, if they should be used with that version of the driver.
pub(super) fn find_in(image: &Root, dir: &Path, driver_version: &str) -> Option<Compat> {
    let names = library_names(image, dir)?;
    let versions = names.iter().filter_map(|name| name.strip_prefix("libcuda.so."));
    let version = versions.max_by_key(|version| cuda_compat::numbers(version))?.to_owned();
    let library = image.image_file(&dir.join(format!("libcuda.so.{version}")))?;
    let file = open_library(&path_of(&library)).pass_over("the image's libcuda")?;
    // This fails for the empty mount point that another toolkit leaves under the same name.
    let supported = supported_drivers(file).pass_over("the image's libcuda")?;
    let fits = cuda_compat::is_preferred(&version, supported.as_deref(), driver_version);
    fits.then(|| Compat { dir: dir.into(), version, names })
}

fn library_names(image: &Root, dir: &Path) -> Option<Vec<String>> {
    let handle = image.image_dir(dir).pass_over(format_args!("the image's {}", dir.display()))?;
    let entries = fs::read_dir(path_of(&handle)).pass_over(dir.display())?.take(MAX_FILES);
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> =
        names.filter(|name| name.starts_with("lib") && name.contains(".so")).collect();
    names.sort();
    Some(names)
}

/// Reads the supported drivers from the ELF note in a forward-compatible `libcuda`. Returns `None` if
/// there is no such note, and fails if the file is not an ELF file.
pub fn supported_drivers(library: impl Read + Seek) -> Result<Option<Vec<u32>>, ParseError> {
    parse(library).map(read_note)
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
