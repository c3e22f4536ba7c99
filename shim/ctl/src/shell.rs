//! Quoting for the command lines that gpushimctl prints or installs.

use std::ffi::OsStr;

use anyhow::{Result, ensure};

/// Quotes a name or a path so that a shell reads it as one word.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    // NUL is the only character that cannot be quoted, and no real name or path contains it.
    let word = word.as_ref().to_string_lossy().replace('\0', "");
    shlex::try_quote(&word).unwrap_or_default().into_owned()
}

/// Fails if the path of `program` needs quoting. Installers refuse such a path instead of quoting
/// it, because Slurm interprets the quotes and `%` patterns in `oci.conf` before a shell does.
pub fn ensure_plain(program: &str) -> Result<()> {
    ensure!(
        quote(program) == program,
        "{program:?} would need quoting; install gpushim under a plain path"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_with_special_characters_are_quoted() {
        for plain in ["/etc/cdi/a.json", "mlx5_0", "0000:17:00.0"] {
            assert_eq!(quote(plain), plain);
        }
        assert_eq!(quote("/etc/cdi/a b;$(c).json"), "'/etc/cdi/a b;$(c).json'");
    }
}
