//! Fuzzes the reading and writing of an image's `ld.so.cache`.

#![no_main]

use gpushim_core::loader_cache::{Entry, LoaderCache};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(mut cache) = LoaderCache::parse(bytes) {
        cache.prefer([Entry::native(b"libcuda.so.1", b"/lib/libcuda.so.1")]);
        assert_eq!(LoaderCache::parse(&cache.to_bytes()), Some(cache));
    }
});
