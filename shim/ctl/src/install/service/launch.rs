//! A daemon's command line and environment, with the place where each part is written. No I/O.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

/// An argument, or a variable's value.
#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub text: String,
    /// The file that has it, or `None` if it was read from the running daemon.
    pub source: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub struct Launch {
    pub words: Vec<Word>,
    pub env: BTreeMap<String, Word>,
    /// The daemon's working directory, if it is not `/`.
    pub dir: Option<PathBuf>,
}

/// A setting from a daemon's command line or environment.
pub struct Flag {
    name: String,
    pub value: String,
    source: Option<PathBuf>,
}

impl Launch {
    /// Every use of the flag that has one of `names`, as `--name value` or `--name=value`.
    pub fn flags(&self, names: &[&str]) -> Vec<Flag> {
        let read = |(index, word): (usize, &Word)| {
            let (name, value) = match word.text.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (&*word.text, self.words.get(index + 1).map(|next| &*next.text)),
            };
            if !names.contains(&name.strip_prefix('-')?.trim_start_matches('-')) {
                return None;
            }
            Some(Flag { name: name.into(), value: value?.into(), source: word.source.clone() })
        };
        self.words.iter().enumerate().filter_map(read).collect()
    }

    /// The last use of a flag, which is the one that counts.
    pub fn flag(&self, names: &[&str]) -> Option<Flag> {
        self.flags(names).pop()
    }

    pub fn variable(&self, name: &str) -> Option<Flag> {
        let Word { text, source } = self.env.get(name)?.clone();
        Some(Flag { name: name.into(), value: text, source })
    }

    /// The value of `flag` as the absolute path that the daemon opens.
    pub fn path(&self, flag: &Flag) -> PathBuf {
        self.dir.as_deref().unwrap_or(Path::new("/")).join(&flag.value).components().collect()
    }

    /// The path of the command's program, if that is named `name` and so is not a wrapper.
    pub fn program(&self, name: &str) -> Option<&Path> {
        Some(Path::new(&self.words.first()?.text)).filter(|path| path.ends_with(name))
    }
}

impl Flag {
    /// Tells the user how to take the flag away.
    pub fn removal(&self) -> String {
        let Some(path) = &self.source else {
            return format!("restart the daemon without {}", self.name);
        };
        // A restart reads an environment file again, but not a unit.
        let has = |part| path.to_string_lossy().contains(part);
        let reload = if has("/systemd/user/") {
            " and run `systemctl --user daemon-reload`"
        } else if has("/systemd/") {
            " and run `systemctl daemon-reload`"
        } else {
            ""
        };
        format!("remove {} from {}{reload}", self.name, path.display())
    }
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}
