//! What holds for every engine, on generated configuration files.

use clap::ValueEnum;
use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::host::{Host, K3S_GENERATED, config_of, options};
use crate::install::engine::Engine;
use crate::install::plan::Options;

#[derive(Debug)]
struct Case {
    engine: Engine,
    name: &'static str,
    default: bool,
    host: Host,
    /// The file that has the user's settings and comments.
    path: &'static str,
    /// Those settings and comments, none of which concerns gpushim.
    lines: Vec<String>,
}

impl Case {
    fn options(&self) -> Options<'static> {
        Options { name: self.name, default: self.default, ..options(self.engine) }
    }
}

prop_compose! {
    fn cases()(
        engine in select(Engine::value_variants()),
        name in select(vec!["gpushim", "nvidia"]),
        default in any::<bool>(),
        version in 2..=3,
        settings in btree_map("x[a-z]{1,6}", ("[a-z /é]{0,8}", " {0,2}", "[ -~]{0,12}"), 0..5),
        line_end in select(vec!["\n", "\r\n"]),
        ends_with_newline in any::<bool>(),
        mode in select(vec![0o600, 0o644, 0o755]),
    ) -> Case {
        let lines: Vec<String> = settings.iter().map(|(key, (value, space, comment))| match engine {
            Engine::Docker => format!("{space}\"{key}\":{space}\"{value}\""),
            _ => format!("{space}{key}{space}= '{value}' #{comment}"),
        }).collect();
        let mut text = match engine {
            Engine::Docker => format!("{{\n{}\n}}", lines.join(",\n")),
            Engine::Containerd => format!("version = {version}\n{}", lines.join("\n")),
            Engine::Slurm => format!("RunTimeRun=crun\n{}", lines.join("\n")),
            _ => lines.join("\n"),
        };
        if ends_with_newline {
            text.push('\n');
        }
        let path = match engine {
            Engine::Enroot => "/etc/enroot/hooks.d/98-nvidia.sh",
            _ => config_of(engine),
        };
        let mut host = Host::with(&[(K3S_GENERATED, "version = 3\n")]);
        host.write(path, &text.replace('\n', line_end), mode);
        Case { engine, name, default: default && engine != Engine::K3s, host, path, lines }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn uninstall_restores_every_file_byte_for_byte(case in cases()) {
        let mut host = case.host.clone();
        let edits = host.install(case.engine, &case.options()).unwrap();
        prop_assert_ne!(&host, &case.host);
        prop_assert_eq!(host.problem(&edits), None);
        host.uninstall(&edits);
        prop_assert_eq!(host, case.host);
    }

    #[test]
    fn a_second_install_changes_nothing(case in cases()) {
        let mut host = case.host.clone();
        let edits = host.install(case.engine, &case.options()).unwrap();
        let installed = host.clone();
        // An install starts by undoing the one in the receipt.
        host.uninstall(&edits);
        host.install(case.engine, &case.options()).unwrap();
        prop_assert_eq!(&host, &installed);
        // The same holds if the receipt was lost.
        host.install(case.engine, &case.options()).unwrap();
        prop_assert_eq!(&host, &installed);
    }

    #[test]
    fn other_settings_and_comments_survive_an_install(case in cases()) {
        let mut host = case.host.clone();
        host.install(case.engine, &case.options()).unwrap();
        let text = host.text(case.path);
        for line in &case.lines {
            prop_assert!(text.contains(line), "{line:?} is not in {text:?}");
        }
    }

    #[test]
    fn a_later_edit_survives_an_uninstall(case in cases()) {
        let mut host = case.host.clone();
        let edits = host.install(case.engine, &case.options()).unwrap();
        let edited = match case.engine {
            Engine::Docker => host.text(case.path).replacen('{', "{\"later\": 1,", 1),
            _ => format!("later = 1\n{}", host.text(case.path)),
        };
        host.write(case.path, &edited, 0o644);
        host.uninstall(&edits);
        let text = host.text(case.path);
        prop_assert!(text.contains("later") && !text.contains("gpushim"), "{text:?}");
        for line in &case.lines {
            prop_assert!(text.contains(line), "{line:?} is not in {text:?}");
        }
    }
}
