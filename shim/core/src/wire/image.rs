//! What gpushim leaves in an image while a container runs, so that it can undo its changes later.

use std::path::Path;

/// A file in the image that lists each path that gpushim has added, ended by a NUL.
pub const JOURNAL: &str = "/.gpushim-added";

/// The journal has this entry once for each container that was started on the root.
pub const INSTALL: &str = "/";
/// While the journal ends with this entry, the libraries are linked and registered for the container that
/// is starting, and need no mount.
pub const LIBRARIES_READY: &str = "//";

/// The modification time, in seconds since 1970, of a file that gpushim has written into a layer. A file
/// that the container has changed has another, and so is kept.
pub const UNTOUCHED_SINCE: u32 = 946_684_801;

const TRAILER_MAGIC: &[u8] = b"gpushim-original";

pub fn journal_entry(path: &Path) -> Vec<u8> {
    [path.as_os_str().as_encoded_bytes(), b"\0"].concat()
}

/// The container can write its journal, so these are only candidates for removal.
pub fn journal_paths(journal: &[u8]) -> Vec<&Path> {
    let entries = journal.split(|byte| *byte == 0).filter_map(|entry| str::from_utf8(entry).ok());
    entries.filter(|entry| !entry.is_empty()).map(Path::new).collect()
}

/// Appends the image's original loader cache to gpushim's, where the loader ignores it. If the
/// container runs `ldconfig`, the copy goes with the cache that it belongs to.
pub fn with_original(mut cache: Vec<u8>, original: &[u8]) -> Vec<u8> {
    cache.extend(original);
    cache.extend((original.len() as u64).to_le_bytes());
    cache.extend(TRAILER_MAGIC);
    cache
}

/// The original that `with_original` appended. It is empty if the image had no cache.
pub fn original_of(cache: &[u8]) -> Option<&[u8]> {
    let (rest, length) = cache.strip_suffix(TRAILER_MAGIC)?.split_last_chunk()?;
    rest.get(rest.len().checked_sub(u64::from_le_bytes(*length).try_into().ok()?)?..)
}
