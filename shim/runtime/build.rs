//! Links the `gpushim` binary as a static position-independent executable in a plain `cargo build`.
//!
//! Dynamic linking would double the time that gpushim adds to a call. Rust's `+crt-static` cannot be
//! used, because it applies to a whole build and `gpushimctl` must stay dynamic to load NVML. So for this
//! one binary, each shared library that the standard library names is shadowed by a linker script that
//! names its static archive.

use std::path::PathBuf;
use std::{env, fs, io};

const C_LIBRARY: &str = "GROUP(-l:libc.a -l:libgcc.a -l:libgcc_eh.a)";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("ENV") != "gnu" || target("FEATURE").contains("crt-static") {
        return Ok(());
    }
    let scripts = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for library in ["c", "gcc_s"] {
        fs::write(scripts.join(format!("lib{library}.so")), C_LIBRARY)?;
    }
    for library in ["dl", "m", "pthread", "rt", "util"] {
        fs::write(scripts.join(format!("lib{library}.so")), format!("INPUT(-l:lib{library}.a)"))?;
    }
    println!("cargo::rustc-link-arg-bin=gpushim=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bin=gpushim=-static-pie");
    Ok(())
}
