//! glibc's `ld.so.cache`, read and written as plain data, so that no `ldconfig` has to be run
//! over an image.

use std::cmp::Ordering;
use std::ffi::{CStr, c_char};

pub const PATH: &str = "/etc/ld.so.cache";
/// Room for some 100,000 libraries.
pub const MAX_BYTES: u64 = 16 << 20;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const COUNT_AT: usize = 20;
const BYTE_ORDER_AT: usize = 28;
const EXTENSION_AT: usize = 32;
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;
/// Before glibc 2.32 the cache starts with a table in this older format.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const EXTENSION_MAGIC: u32 = 0xEAA4_2174;
const HWCAPS_SECTION: u32 = 1;

/// How `ldconfig` marks a library of this architecture.
const NATIVE_FLAGS: u32 = if cfg!(target_arch = "x86_64") {
    0x0303
} else if cfg!(target_arch = "aarch64") {
    0x0a03
} else if cfg!(target_arch = "powerpc64") {
    0x0503
} else {
    0x0003
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub path: &'a [u8],
    flags: u32,
    os_version: u32,
    hwcap: u64,
}

impl<'a> Entry<'a> {
    pub fn native(name: &'a [u8], path: &'a [u8]) -> Self {
        Self { name, path, flags: NATIVE_FLAGS, os_version: 0, hwcap: 0 }
    }

    pub fn is_native(&self) -> bool {
        self.flags == NATIVE_FLAGS
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoaderCache<'a> {
    pub entries: Vec<Entry<'a>>,
    /// The names of `glibc-hwcaps` directories, which entries refer to by position.
    hwcaps: Vec<&'a [u8]>,
}

impl<'a> LoaderCache<'a> {
    /// Returns `None` for a corrupt file, which the loader would ignore too.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let start = if file.starts_with(OLD_MAGIC) {
            (16 + 12 * word(file, 12)? as usize).next_multiple_of(8)
        } else {
            0
        };
        let cache = file.get(start..).filter(|cache| cache.starts_with(MAGIC))?;
        // Every entry could point at the same long string, which would make a small file expand to a
        // huge one when it is written again. So the total length of the strings is limited.
        let mut budget = 4 * file.len();
        let mut string = |offset: u32| {
            let text = CStr::from_bytes_until_nul(cache.get(offset as usize..)?).ok()?.to_bytes();
            budget = budget.checked_sub(text.len())?;
            Some(text)
        };
        let table =
            cache.get(HEADER_BYTES..)?.get(..word(cache, COUNT_AT)? as usize * ENTRY_BYTES)?;
        let mut entries = Vec::with_capacity(table.len() / ENTRY_BYTES);
        for entry in table.chunks_exact(ENTRY_BYTES) {
            entries.push(Entry {
                flags: word(entry, 0)?,
                name: string(word(entry, 4)?)?,
                path: string(word(entry, 8)?)?,
                os_version: word(entry, 12)?,
                hwcap: u64::from_ne_bytes(entry[16..].try_into().ok()?),
            });
        }
        let section = hwcaps_section(file, word(cache, EXTENSION_AT)? as usize).unwrap_or_default();
        let hwcaps = section.chunks_exact(4).map(|offset| string(word(offset, 0)?));
        Some(Self { entries, hwcaps: hwcaps.collect::<Option<_>>()? })
    }

    /// Adds `entries`, each ahead of any existing entry with the same name.
    pub fn prefer(&mut self, entries: impl IntoIterator<Item = Entry<'a>>) {
        self.entries.splice(0..0, entries);
        // The loader does a binary search in descending order, and takes the first entry with the
        // name. The sort is stable, so the new entries stay ahead.
        self.entries.sort_by(|a, b| compare_names(b.name, a.name));
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let strings_at = HEADER_BYTES + ENTRY_BYTES * self.entries.len();
        let paths: usize = self.entries.iter().map(|entry| entry.path.len() + 1).sum();
        let mut file = Vec::with_capacity(strings_at + paths);
        file.resize(strings_at, 0);
        for (number, entry) in self.entries.iter().enumerate() {
            let path = append_string(&mut file, entry.path);
            let name = match entry.path.strip_suffix(entry.name) {
                Some(dir) => path + dir.len() as u32,
                None => append_string(&mut file, entry.name),
            };
            let row = &mut file[HEADER_BYTES + ENTRY_BYTES * number..];
            put(row, &[entry.flags, name, path, entry.os_version]);
            row[16..ENTRY_BYTES].copy_from_slice(&entry.hwcap.to_ne_bytes());
        }
        let hwcaps: Vec<u32> =
            self.hwcaps.iter().map(|name| append_string(&mut file, name)).collect();

        let counts = [self.entries.len() as u32, (file.len() - strings_at) as u32];
        file[..MAGIC.len()].copy_from_slice(MAGIC);
        put(&mut file[COUNT_AT..], &counts);
        file[BYTE_ORDER_AT] = if cfg!(target_endian = "little") { 2 } else { 3 };
        if !hwcaps.is_empty() {
            let (at, size) = (file.len().next_multiple_of(4), 4 * hwcaps.len() as u32);
            let header = [EXTENSION_MAGIC, 1, HWCAPS_SECTION, 0, at as u32 + 24, size];
            let extension = [&header[..], &hwcaps].concat();
            file.resize(at + 4 * extension.len(), 0);
            put(&mut file[at..], &extension);
            put(&mut file[EXTENSION_AT..], &[at as u32]);
        }
        file
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

fn put(bytes: &mut [u8], words: &[u32]) {
    for (slot, word) in bytes.chunks_exact_mut(4).zip(words) {
        slot.copy_from_slice(&word.to_ne_bytes());
    }
}

/// Returns the string's offset in the file.
fn append_string(file: &mut Vec<u8>, text: &[u8]) -> u32 {
    let offset = file.len() as u32;
    file.extend_from_slice(text);
    file.push(0);
    offset
}

fn hwcaps_section(file: &[u8], extension_at: usize) -> Option<&[u8]> {
    let extension = file.get(extension_at..).filter(|e| word(e, 0) == Some(EXTENSION_MAGIC))?;
    let mut sections = extension.get(8..)?.chunks_exact(16).take(word(extension, 4)? as usize);
    let section = sections.find(|section| word(section, 0) == Some(HWCAPS_SECTION))?;
    file.get(word(section, 8)? as usize..)?.get(..word(section, 12)? as usize)
}

/// The loader's order: byte by byte, except that a run of digits compares as a number, and is greater
/// than any other byte.
fn compare_names(a: &[u8], b: &[u8]) -> Ordering {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Token {
        Byte(c_char),
        Number(u64),
    }
    fn tokens(name: &[u8]) -> impl Iterator<Item = Token> {
        let runs = name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        let push_digit =
            |n: u64, digit: &u8| n.saturating_mul(10).saturating_add((digit - b'0').into());
        let token = move |run: &[u8]| match run[0] {
            b'0'..=b'9' => Token::Number(run.iter().fold(0, push_digit)),
            byte => Token::Byte(byte as c_char),
        };
        runs.map(token).chain([Token::Byte(0)])
    }
    tokens(a).cmp(tokens(b))
}
