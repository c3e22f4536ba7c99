//! Fuzzes the reading of an image's forward-compatibility library.

#![no_main]

use gpushim_host::inject::compat::supported_drivers;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(supported_drivers(std::io::Cursor::new(bytes))));
