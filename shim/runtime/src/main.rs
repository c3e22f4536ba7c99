//! The entry point of `gpushim`.

// Rust's usual entry point would ignore SIGPIPE and reopen closed standard streams. The low-level
// runtime must inherit both exactly as the engine left them.
#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    gpushim::main(&std::env::args_os().collect::<Vec<_>>())
}
