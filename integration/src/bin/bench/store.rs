//! Times the storing of a driver whose files are as large as a real one's.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use gpushim_integration::host::driver;
use gpushim_integration::machines::Model;
use gpushim_integration::shell::{bind, built, command, run as run_words, scratch_dir, write};

use crate::measure::{Table, Who, time};

const STATE: &str = "/var/lib/gpushim";
/// The libraries are padded to this size in all.
const LIBRARY_MB: usize = 800;
/// `nvoptix.bin` stands for the files that have no version in their name, and so are always copied.
const UNVERSIONED_MB: usize = 60;

pub fn run(table: &Table) -> Result<()> {
    // A simulated host's own files are in memory.
    let disk = built("bench")?.with_file_name("bench-store");
    fs::create_dir_all(&disk)?;
    bind(&disk, STATE)?;
    let outcome =
        [("hard links", Path::new(STATE).join("source")), ("a copy", scratch_dir("driver")?)]
            .iter()
            .try_for_each(|(how, root)| {
                row(table, &format!("Storing a driver of 860 MB on disk, by {how}"), root)
            });
    nix::mount::umount(STATE)?;
    fs::remove_dir_all(disk)?;
    outcome
}

fn row(table: &Table, case: &str, root: &Path) -> Result<()> {
    if !table.wants(case) {
        return Ok(());
    }
    install_padded(root)?;
    let config = root.join("config.toml");
    write(&config, format!("driver_root = {root:?}"))?;
    table.row(case, 2, &[Who::Gpushim], |_| {
        run_words(&format!("rm -rf {STATE}/drivers"))?;
        nix::unistd::sync();
        time(command("gpushimctl discover").env("GPUSHIM_CONFIG", &config))
    })?;
    Ok(fs::remove_dir_all(root)?)
}

fn install_padded(root: &Path) -> Result<()> {
    driver::install_files(&Model::Nvswitch8.machine(), driver::VERSION, root)?;
    let libraries = fs::read_dir(driver::library_dir(root))?.flatten().map(|entry| entry.path());
    // The stand-in NVML reads the end of its own file.
    let libraries: Vec<_> = libraries
        .filter(|path| {
            path.to_str()
                .is_some_and(|path| path.ends_with(driver::VERSION) && !path.contains("-ml.so"))
        })
        .collect();
    let pad = |path: &Path, bytes: usize| {
        OpenOptions::new().append(true).open(path)?.write_all(&vec![1; bytes])
    };
    for library in &libraries {
        pad(library, LIBRARY_MB * 1_000_000 / libraries.len())?;
    }
    Ok(pad(&root.join("usr/share/nvidia/nvoptix.bin"), UNVERSIONED_MB * 1_000_000)?)
}
