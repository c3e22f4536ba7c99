//! The hash in the names of stored files.

use std::hash::Hasher;

use fnv::FnvHasher;

/// A short file name for `key`, which is the same in every release.
pub fn stable_hash(key: &[u8]) -> String {
    format!("{:016x}", stable_number(key))
}

pub fn stable_number(key: &[u8]) -> u64 {
    let mut hasher = FnvHasher::default();
    hasher.write(key);
    hasher.finish()
}
