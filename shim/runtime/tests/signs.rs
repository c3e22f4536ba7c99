use gpushim::container::Container;
use gpushim::request::{Request, may_ask};
use gpushim_cdi::bundle::View;
use gpushim_config::Config;
use proptest::prelude::*;
use serde_json::json;

const KEY: &str = " ?((?i-u)gpushim/(gpus|peers|rdma|net|mps|typo)|cdi\\.k8s\\.io/a|other)";
const NAME: &str = "GPUSHIM_(GPUS|RDMA)|(NVIDIA|AMD|MELLANOX|CUDA|ROCR)_VISIBLE_DEVICES|NVIDIA_(MOFED|GDS)|SLURM_JOB_ID|PATH";
const VALUE: &str = "all|0|none|void|enabled|a\\.b/c=d";

/// Writes every `step`th letter or slash as an escape.
fn escaped(json: &str, step: usize) -> String {
    let spell = |(at, c): (usize, char)| match c {
        '/' if at % step == 1 => r"\/".into(),
        'A'..='Z' | 'a'..='z' if at % step == 1 => format!("\\u{:04x}", c as u32),
        _ => c.to_string(),
    };
    json.chars().enumerate().map(spell).collect()
}

#[test]
fn what_the_engines_write_shows_no_sign() {
    let bundle = json!({ "args": ["a && b > c"], "path": "/usr/bin/gpushim", "io.kubernetes.cri": "k8s.io" });
    assert!(!may_ask(bundle.to_string().replace('&', r"\u0026").as_bytes()));
}

proptest! {
    #[test]
    fn no_request_is_ruled_out(
        annotations in prop::collection::btree_map(KEY, VALUE, 0..2),
        env in prop::collection::vec((NAME, VALUE), 0..3),
        step in 1..200usize,
    ) {
        let env: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let plain = json!({ "annotations": annotations, "process": { "env": env } }).to_string();
        for text in [escaped(&plain, step), plain.replace('/', r"\/"), plain] {
            let mut container = Container::default();
            container.bundle = View::parse(text.as_bytes()).unwrap();
            let is_silent = Request::read(&container, &Config::default()).is_ok_and(|request| request.is_none());
            prop_assert!(is_silent || may_ask(text.as_bytes()), "{}", text);
        }
    }
}
