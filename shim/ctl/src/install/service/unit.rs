//! The `[Service]` section of a systemd unit and its drop-ins, and the command that it runs. No I/O.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::env_file;
use super::launch::{Launch, Word};

#[derive(Default)]
pub struct Unit {
    exec_start: Option<Word>,
    env: BTreeMap<String, Word>,
    /// The glob patterns of the files that `EnvironmentFile=` names.
    pub env_files: Vec<String>,
    dir: Option<PathBuf>,
}

impl Unit {
    /// Applies the unit file or drop-in at `path`. `specifiers` has the values of `%h` and its like.
    pub fn apply(&mut self, path: &Path, text: &str, specifiers: &[(char, String)]) {
        let word = |text: &str| Word { text: text.into(), source: Some(path.into()) };
        let mut is_in_service = false;
        for line in logical_lines(text) {
            if line.starts_with('[') {
                is_in_service = line == "[Service]";
            }
            let Some((key, value)) = line.split_once('=') else { continue };
            if !is_in_service {
                continue;
            }
            // An empty value resets a list.
            match (key.trim(), &*expand_specifiers(value.trim(), specifiers)) {
                ("ExecStart", command) => self.exec_start = Some(word(command)),
                ("Environment", "") => self.env.clear(),
                ("Environment", assignments) => {
                    for assignment in split(assignments) {
                        if let Some((name, value)) = assignment.split_once('=') {
                            self.env.insert(name.into(), word(value));
                        }
                    }
                }
                ("EnvironmentFile", "") => self.env_files.clear(),
                ("EnvironmentFile", file) => {
                    self.env_files.push(file.trim_start_matches('-').into());
                }
                ("WorkingDirectory", dir) => {
                    let dir = PathBuf::from(dir.trim_start_matches('-'));
                    self.dir = dir.is_absolute().then_some(dir);
                }
                _ => {}
            }
        }
    }

    /// Applies one of `env_files`. Those override `Environment=`, so this comes after `apply`.
    pub fn apply_env_file(&mut self, path: &Path, text: &str) {
        for (name, text) in env_file::parse(text) {
            self.env.insert(name, Word { text, source: Some(path.into()) });
        }
    }

    pub fn launch(self) -> Launch {
        let mut words = self.exec_start.as_ref().map(|line| self.words(line)).unwrap_or_default();
        if let Some(shell) = words.first()
            && ["sh", "bash", "dash"].iter().any(|name| Path::new(&shell.text).ends_with(name))
            && let Some(index) = words.iter().position(|word| word.text.ends_with('c'))
            && let [script, arguments @ ..] = &words[index + 1..]
        {
            let script = Word { text: script.text.replace("$$", "$"), ..script.clone() };
            words = [&self.words(&script), arguments].concat();
        }
        if let Some(program) = words.first_mut() {
            program.text = program.text.trim_start_matches(['-', '@', '+', '!', ':']).into();
        }
        Launch { words, env: self.env, dir: self.dir }
    }

    /// `$NAME` as a whole word becomes any number of words, and `${NAME}` is replaced inside a word.
    fn words(&self, line: &Word) -> Vec<Word> {
        let mut words = Vec::new();
        for text in split(&line.text) {
            if let Some(name) = text.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                if let Some(Word { text, source }) = self.env.get(name) {
                    let parts = split(text).into_iter();
                    words.extend(parts.map(|text| Word { text, source: source.clone() }));
                }
                continue;
            }
            let mut word = Word { text: String::new(), source: line.source.clone() };
            let mut rest = &*text;
            while let Some((head, tail)) = rest.split_once("${")
                && let Some((name, tail)) = tail.split_once('}')
            {
                word.text += head;
                if let Some(value) = self.env.get(name) {
                    // A flag's source is the file that has its name, which starts the word.
                    if word.text.is_empty() {
                        word.source.clone_from(&value.source);
                    }
                    word.text += &value.text;
                }
                rest = tail;
            }
            word.text += rest;
            words.push(word);
        }
        words
    }
}

/// The lines without comments, and with each line that ends in a backslash joined to the next.
fn logical_lines(text: &str) -> Vec<String> {
    let text = env_file::with_line_feeds(text);
    let lines = text.trim_start_matches('\u{feff}').lines();
    let mut joined = String::new();
    for line in lines.filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        match line.strip_suffix('\\') {
            Some(start) => joined.extend([start, " "]),
            None => joined.extend([line, "\n"]),
        }
    }
    joined.lines().map(|line| line.trim().into()).collect()
}

fn expand_specifiers(value: &str, specifiers: &[(char, String)]) -> String {
    let expand = |part: &str| {
        let replace = |text: String, (letter, value): &(char, String)| {
            text.replace(&format!("%{letter}"), value)
        };
        specifiers.iter().fold(part.into(), replace)
    };
    value.split("%%").map(expand).collect::<Vec<_>>().join("%")
}

/// systemd quotes words as a shell does, but tolerates an unclosed quote in a variable.
fn split(text: &str) -> Vec<String> {
    shlex::split(text).unwrap_or_else(|| text.split_whitespace().map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    /// The value of `--flag` after a stock unit, a drop-in and an environment file, and its remedy.
    fn flag(drop_in: &str, env_file: &str) -> Option<String> {
        let mut unit = Unit::default();
        unit.apply("unit".as_ref(), "[Service]\nExecStart=/bin/d -H fd:// $OPTS\n", &[]);
        unit.apply("drop-in".as_ref(), drop_in, &[('N', "docker".into())]);
        unit.apply_env_file("env".as_ref(), env_file);
        let flag = unit.launch().flag(&["flag"])?;
        Some(format!("{} {}", flag.value, flag.removal().rsplit(' ').next()?))
    }

    #[test]
    fn a_flag_is_found_with_the_file_that_has_it() {
        for (lines, env_file, expected) in [
            ("", "", None),
            ("", "OPTS='--flag a --flag=b'", Some("b env")),
            ("", "export OPTS=--flag=a", None),
            ("Environment=A=1 \"OPTS=--flag a\"", "", Some("a drop-in")),
            ("Environment=OPTS=--flag=a", "OPTS=", None),
            ("Environment=OPTS=--flag=a\nEnvironment=", "", None),
            ("ExecStart=\nExecStart=/bin/d", "OPTS=--flag=a", None),
            ("ExecStart=/bin/d --flag=/${A}/%N%%", "A=a b", Some("/a b/docker% drop-in")),
            ("ExecStart=/bin/d ${A}", "A=--flag=a", Some("a env")),
            ("ExecStart=/bin/d \\\n# --flag=a \\\n  --flag-b=b", "", None),
            ("ExecStart=/bin/sh -c 'exec d $A'", "A=--flag a", Some("a env")),
            ("ExecStart=/bin/bash -ec 'exec d $$A'", "A=--flag a", Some("a env")),
            ("ExecStart=/bin/sh -e -c 'exec d \"$$@\"' - $A", "A=--flag a", Some("a env")),
            ("ExecStart=/bin/d.sh --icc -D --flag=a", "", Some("a drop-in")),
            ("ExecStartPre=/bin/d --flag=a\n[Unit]\nExecStart=/bin/d --flag=a", "", None),
        ] {
            let found = flag(&format!("[Service]\n{lines}\n"), env_file);
            assert_eq!(found.as_deref(), expected, "{lines:?} {env_file:?}");
        }
    }

    proptest! {
        #[test]
        fn the_layout_of_a_unit_does_not_change_a_flag(
            value in "[a-z/.=-]{1,8}",
            mark in select(vec!["", "\u{feff}"]),
            space in "[ \t]{0,2}",
            gap in select(vec![" ", "\t", " \\\n", "\\\n; no\n  "]),
            separator in select(vec![" ", "=", " \\\n"]),
            quote in select(vec!["", "'", "\""]),
            line_end in select(vec!["\n", "\r\n", "\r"]),
        ) {
            let command = format!("-/bin/d{gap}--flag{separator}{quote}{value}{quote}{gap}-D");
            let text = format!("{mark}[Service]{space}\n{space}ExecStart{space}={space}{command}");
            let found = flag(&text.replace('\n', line_end), "");
            prop_assert_eq!(found, Some(format!("{value} drop-in")));
        }

        #[test]
        fn text_without_the_flag_never_gives_it(text in "[A$\\{}%='\" \\\\\n#é]{0,24}") {
            prop_assert_eq!(flag(&format!("[Service]\nExecStart={text}"), &text), None);
        }
    }
}
