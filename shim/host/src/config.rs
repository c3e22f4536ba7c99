//! Finding and reading `config.toml`.

use std::env;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpushim_config::Config;

use crate::log::PassOver;
use crate::system::{files, trust};

const MAX_BYTES: u64 = 1 << 20;

/// A missing file means the defaults.
pub fn load() -> Result<Config> {
    let path = path();
    let parse = || match read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Config::default()),
        bytes => Config::parse(str::from_utf8(&bytes?)?),
    };
    let config = parse().with_context(|| path.display().to_string())?;
    Ok(Config { path, ..config })
}

/// What is still usable of a file that `load` has refused.
pub fn salvage() -> Config {
    let path = path();
    let bytes = read(&path).pass_over(path.display()).unwrap_or_default();
    Config { path, ..Config::salvage_from(&String::from_utf8_lossy(&bytes)) }
}

/// Whether the file sets `runtimes`, but `salvage` could not use the setting.
pub fn has_lost_runtimes(salvaged: &Config) -> bool {
    if salvaged.runtimes != Config::default().runtimes {
        return false;
    }
    // The file may be untrusted, so its text decides only whether there is a warning.
    let bytes = files::read(&salvaged.path, MAX_BYTES).pass_over(salvaged.path.display());
    let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
    text.lines().any(|line| line.split('#').next().is_some_and(|code| code.contains("runtimes")))
}

fn path() -> PathBuf {
    let named = env::var_os("GPUSHIM_CONFIG").filter(|path| !path.is_empty());
    named.map_or_else(|| Config::DEFAULT_PATH.into(), PathBuf::from)
}

/// Unlike `files::read`, this accepts `/dev/null` or a pipe, which `GPUSHIM_CONFIG` may name.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    trust::check(path)?;
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over the limit of 1 MiB"));
    }
    Ok(bytes)
}
