//! Splitting one level of a command line into flags and operands.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::flags::Flags;

/// The flags and the first operand at one level of the command line.
#[derive(Default)]
pub struct Scan<'a> {
    flags: Vec<(&'a [u8], Option<&'a OsStr>)>,
    /// For each of `flags`, the index of its last word.
    ends: Vec<usize>,
    pub has_unknown_flag: bool,
    /// A `--` has ended the flags.
    pub has_separator: bool,
    /// The index of the first word that is neither a flag nor a flag's value.
    pub operand: Option<usize>,
    /// The index of the last word that follows an unknown flag. It may be that flag's value or the operand.
    doubtful: Option<usize>,
}

impl<'a> Scan<'a> {
    /// If `is_operand` is given, the scan stops at the operand. That function then decides whether a word
    /// after an unknown flag is the operand.
    pub fn of(
        args: &'a [OsString],
        known: &Flags,
        is_operand: Option<&dyn Fn(&OsStr) -> bool>,
    ) -> Self {
        let mut scan = Self::default();
        let mut after_unknown = false;
        let mut words = args.iter().enumerate();
        while let Some((at, word)) = words.next() {
            match word.as_bytes() {
                b"--" => {
                    scan.has_separator = true;
                    scan.operand = scan.operand.or(words.next().map(|(at, _)| at));
                    break;
                }
                [b'-', _, ..] => {
                    let next = || words.next().map(|(_, value)| value.as_os_str());
                    after_unknown = !scan.read_flag(word.as_bytes(), known, next);
                    scan.ends.resize(scan.flags.len(), args.len() - words.len() - 1);
                }
                _ if std::mem::take(&mut after_unknown)
                    && !is_operand.is_some_and(|test| test(word)) =>
                {
                    scan.doubtful = Some(at);
                }
                _ => {
                    scan.operand.get_or_insert(at);
                    if is_operand.is_some() {
                        break;
                    }
                }
            }
        }
        scan
    }

    /// Returns false for an unknown flag whose value may be the next word.
    fn read_flag(
        &mut self,
        word: &'a [u8],
        known: &Flags,
        next: impl FnOnce() -> Option<&'a OsStr>,
    ) -> bool {
        let among =
            |names: &[&str], name: &[u8]| names.iter().any(|known| known.as_bytes() == name);
        // Go takes one dash or two, before a long name or a short one.
        let (long, body) =
            word.strip_prefix(b"--").map_or((false, &word[1..]), |body| (true, body));
        let mut parts = body.splitn(2, |byte| *byte == b'=');
        let (name, attached) =
            (parts.next().unwrap_or_default(), parts.next().map(OsStr::from_bytes));
        if among(known.with_value, name) {
            self.flags.push((name, attached.or_else(next)));
            return true;
        }
        if among(known.switches, name) {
            self.flags.push((name, attached));
            return true;
        }
        // crun and youki also take `-db DIR` and `-bDIR`.
        let switches = body.iter().take_while(|letter| among(known.switches, &[**letter])).count();
        let is_cluster = body.get(switches).is_none_or(|next| among(known.with_value, &[*next]));
        if !long && is_cluster {
            self.flags.extend(body[..switches].chunks(1).map(|letter| (letter, None)));
        }
        match body[switches..].split_at_checked(1) {
            Some((letter, value)) if !long && among(known.with_value, letter) => {
                let value = Some(OsStr::from_bytes(value)).filter(|value| !value.is_empty());
                self.flags.push((letter, value.or_else(next)));
                true
            }
            None if !long => true,
            _ => {
                self.has_unknown_flag = true;
                attached.is_some()
            }
        }
    }

    /// The index in `flags` of each use of a flag.
    fn uses(&self, names: &[&str]) -> impl Iterator<Item = usize> {
        (0..self.flags.len())
            .filter(|at| names.iter().any(|name| name.as_bytes() == self.flags[*at].0))
    }

    fn last(&self, names: &[&str]) -> Option<Option<&'a OsStr>> {
        self.uses(names).last().map(|at| self.flags[at].1)
    }

    /// The index of the word that ends with a flag's `value`.
    pub fn position(&self, names: &[&str]) -> Option<usize> {
        self.uses(names).last().map(|at| self.ends[at])
    }

    /// Every value of a flag that may be repeated.
    pub fn values(&self, names: &[&str]) -> impl Iterator<Item = &'a OsStr> {
        self.uses(names).filter_map(|at| self.flags[at].1)
    }

    /// Returns `None` if the switch is not given.
    pub fn switch(&self, names: &[&str]) -> Option<bool> {
        const FALSE: [&str; 6] = ["0", "f", "F", "false", "False", "FALSE"];
        Some(self.last(names)?.is_none_or(|value| !FALSE.iter().any(|no| value == *no)))
    }

    /// The index of the container's ID.
    pub fn id_position(&self) -> Option<usize> {
        self.operand.or(self.doubtful)
    }

    pub fn has(&self, names: &[&str]) -> bool {
        self.switch(names) == Some(true)
    }

    pub fn value(&self, names: &[&str]) -> Option<&'a OsStr> {
        self.last(names)?.filter(|value| !value.is_empty())
    }

    pub fn path(&self, names: &[&str]) -> Option<&'a Path> {
        self.value(names).map(Path::new)
    }

    /// Returns `None` if the runtime will start nothing, because it will print its help or lacks an ID.
    pub fn id(&self, args: &'a [OsString]) -> Option<&'a str> {
        if self.has(&["help", "h"]) {
            return None;
        }
        args[self.id_position()?].to_str()
    }
}
