//! Root filesystems for containers, made from the real machine's files.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::host::driver;
use crate::shell::{Outcome, built, command, copy_program, link, on_path, scratch_dir, write};

/// Makes a small glibc image with `probe`, `ldconfig` and busybox, if installed, and no driver.
pub fn small() -> Result<PathBuf> {
    let root = scratch_dir("image")?;
    add_program(&root, &built("probe")?, "usr/bin/probe")?;
    if let Some(ldconfig) = on_path("ldconfig.real").or_else(|| on_path("ldconfig")) {
        add_program(&root, &ldconfig, "sbin/ldconfig")?;
    }
    if let Some(busybox) = on_path("busybox") {
        add_program(&root, &busybox, "bin/busybox")?;
        let applets = command("busybox --list").succeed()?;
        for applet in applets.lines().filter(|applet| *applet != "busybox") {
            link("busybox", root.join("bin").join(applet))?;
        }
    }
    write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\n")?;
    write(root.join("etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n")?;
    write(root.join("etc/ld.so.conf.d/libc.conf"), "/usr/local/lib\n")?;
    std::fs::create_dir(root.join("tmp"))?;
    index_libraries(&root)?;
    Ok(root)
}

/// Adds `count` libraries to an image and to its loader cache.
pub fn add_libraries(root: &Path, count: usize) -> Result<()> {
    for number in 0..count {
        let name = format!(
            "lib{:x}-part{}.so.{}",
            fastrand::Rng::with_seed(number as u64).u32(..),
            number % 7,
            number % 12
        );
        write(driver::library_dir(root).join(&name), driver::empty_library(&name)?)?;
    }
    index_libraries(root)
}

/// Compiles C source into `output`. `compiler` is a command and its flags.
pub fn compile(compiler: &str, source: &str, output: &Path) -> Result<()> {
    let file = scratch_dir("source")?.join("main.c");
    write(&file, source)?;
    write(output, "")?;
    command(compiler).arg(file).arg("-o").arg(output).succeed().map(drop)
}

/// Rebuilds the image's loader cache with the real `ldconfig`.
pub fn index_libraries(root: &Path) -> Result<()> {
    command("ldconfig -r").arg(root).succeed().map(drop)
}

/// Copies a program in, with the libraries that it needs.
pub fn add_program(root: &Path, program: &Path, at: &str) -> Result<()> {
    copy_program(program, root.join(at))?;
    let needed = command("ldd").arg(program).succeed().unwrap_or_default();
    for library in needed.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        copy_program(Path::new("/").join(library), root.join(library))?;
    }
    Ok(())
}
