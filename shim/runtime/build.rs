//! Links the `gpushim` binary statically in a plain `cargo build`, with a start's code side by side.
//!
//! Dynamic linking would double the cost of a call, but `+crt-static` holds for a whole build, and
//! `gpushimctl` must stay dynamic to load NVML. So each shared library that the standard library
//! names is shadowed, for this binary alone, by a linker script that names its static archive.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const START_CODE: &str = "start-code.ld";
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
    println!("cargo::rustc-link-arg-bin=gpushim=-static");
    // Relocating a position-independent build costs three times what all our code does in a call.
    println!("cargo::rustc-link-arg-bin=gpushim=-no-pie");
    gather_start_code(&scripts.join("order.ld"))
}

/// A start runs a tenth of the code. Scattered, that costs a page fault for every 64 KB of the rest.
fn gather_start_code(script: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed={START_CODE}");
    // The default linkers read such a script, and gold and mold do not.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let own_linker = flags.contains("link") || env::var_os("RUSTC_LINKER").is_some();
    if own_linker || env::var("PROFILE").is_ok_and(|profile| profile != "release") {
        return Ok(());
    }
    let sections = fs::read_to_string(START_CODE)?;
    fs::write(
        script,
        format!("SECTIONS {{ .text.start : {{ {sections} }} }} INSERT BEFORE .text;"),
    )?;
    println!("cargo::rustc-link-arg-bin=gpushim=-T{}", script.display());
    Ok(())
}
