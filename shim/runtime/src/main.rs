// Rust's own entry point would ignore SIGPIPE and reopen closed standard streams. The runtime
// that we exec must inherit both just as the engine left them.
#![no_main]

#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    gpushim::command::main(&std::env::args_os().collect::<Vec<_>>())
}
