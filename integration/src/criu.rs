//! Real CRIU on a simulated host.

use std::env::consts::ARCH;

use anyhow::{Context, Result};

use crate::host::{self, driver};
use crate::shell::write_program;

/// CRIU comes from a newer Debian, so it runs with that release's loader and libraries.
///
/// This CRIU cannot dump a network namespace on Linux 7, which has no UDP-Lite. A container that is to be
/// checkpointed must therefore share the host's.
pub fn install() -> Result<()> {
    let root = host::tool("criu")?;
    let libraries = driver::library_dir(&root);
    let mut files = libraries.read_dir()?.flatten();
    let loader = files.find(|file| file.file_name().as_encoded_bytes().starts_with(b"ld-linux"));
    let loader = loader.with_context(|| format!("CRIU has no loader for {ARCH}"))?.path();
    let [loader, libraries, root] = [&loader, &libraries, &root].map(|path| path.display());
    let script = format!(
        "#!/bin/sh\nexec '{loader}' --library-path '{libraries}' '{root}/usr/sbin/criu' \"$@\"\n"
    );
    write_program("/usr/local/sbin/criu", script)
}
