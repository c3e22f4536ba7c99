//! Builds an empty shared library whose soname has room to be overwritten.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let soname = "@".repeat(64);
    let library = format!("{}/empty.so", env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new("cc")
        .args(["-shared", "-nostdlib", "-x", "c", "/dev/null", "-o", &library])
        .arg(format!("-Wl,-soname,{soname}"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cc cannot link a shared library");
    println!("cargo::rustc-env=EMPTY_LIBRARY={library}");
    println!("cargo::rustc-env=EMPTY_LIBRARY_SONAME={soname}");
}
