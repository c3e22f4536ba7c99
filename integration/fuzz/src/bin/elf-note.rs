#![no_main]

use gpushim::hook::driver::compat::supported_drivers;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(supported_drivers(std::io::Cursor::new(bytes))));
